// Package stream moves buffers through byte streams that never block, a step at
// a time. Elements that lie side by side go straight from and into their memory;
// others pass through a small scratch area.
//
// [Queues] adds what an Endpoint needs: the buffers that are posted on each stream, in order.
// One goroutine at a time uses any of these types.
package stream
