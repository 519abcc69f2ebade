// Package store is where the ranks of a job meet before they are connected.
//
// A [Store] has the semantics of PyTorch's. Jobs that share a file, a port or a Redis server
// never get each other's ranks: see [ForMeeting].
//
// Any goroutine may call a Store, and a call that waits holds up no other.
package store
