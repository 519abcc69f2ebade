// Package relay runs every operation on device memory through pinned host memory
// and the engine for host memory. It needs nothing of the ranks' placement.
//
// An operation is cut into commands, each a few copies between its tensors and the
// staging memory. Enqueue puts them all on the operation's stream, in a few
// kernels, with their contents left open. A goroutine, the proxy, fills them in and
// lets them go, and between them runs operations on the host.
//
// The proxy never calls CUDA, where another thread may hold the driver while it
// waits for this very stream. There is no second stream, which might share a
// hardware queue with the first, and so wait behind it.
package relay
