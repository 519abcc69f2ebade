// Package queue runs the operations that package processgroup has checked. A [Queue] numbers, orders,
// times and records those of one communicator, and sees each to its end. A [Task] is one operation.
//
// Every task runs in a fifo, which advances one at a time. The collectives share one, each message has
// its own, and on a GPU there is one for each set of operations that the device runs in order. Whoever
// has taken a fifo advances its oldest task, which is one of three:
//
//   - The caller that issues the task, if the fifo is free: for a [Slice] if the call is synchronous, and
//     for some microseconds if it is not and a waiter is expected. A synchronous call that ends there allocates no task.
//   - A caller that waits for the task, which saves two hand-overs.
//   - Otherwise the fifo's goroutine, which exists only while there is something to run. Messages
//     that no caller waits for share one goroutine instead.
//
// The one way round a task is the communicator's fast path, which a small call tries first.
//
// The files are in layers. At the bottom are the data (queue, task, fifo, clocks, future), then who is to run a fifo (overlap,
// messages, schedule), then running one (step, ending, serve), and on top the callers (issue, waiting, launch, departure).
// A file calls only downwards.
//
// Invariants: collectives have the effect of running in the order issued, and a callback's come where
// the callback was added (see [Place]). A task ends only once the backend has let go of its buffers.
// The first failure is final, and Close reports any that the program has not seen.
//
// Any goroutine may call any function, but for [Place.Leave]. A task's advancing is locked before
// its queue's mu, and no one waits for another rank or runs a callback while holding mu.
package queue
