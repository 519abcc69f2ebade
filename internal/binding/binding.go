// Package binding gives lccl's C ABI what it needs of package processgroup, and Go programs do not.
//
// Processgroup sets these as it is initialised. It imports this package, so its types cannot be named here.
package binding

import "lccl/internal/queue"

// Of returns the [Group] of a *processgroup.Group.
var Of func(group any) *Group

// A Group is a binding's view of one.
type Group struct {
	Queue *queue.Queue
	// BlockingWait is LCCL_BLOCKING_WAIT, which asks a framework whose waits only order streams to wait for the task instead.
	BlockingWait bool
}

// Issue is an [IssueFunc] of *processgroup.Group and processgroup.Request.
var Issue any

// An IssueFunc checks a request and hands it to [queue.Queue.Issue], or to a GPU's queue. While the
// latter waits for other ranks it calls interrupt, unless that is nil. An error from it aborts the group.
//
// The request is passed by value, as a pointer that goes through a variable would move it to the heap.
type IssueFunc[G, R any] func(group G, request R, synchronous bool, interrupt func() error) (*queue.Task, error)
