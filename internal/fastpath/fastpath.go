// Package fastpath is the contract of a communicator's fast path.
//
// The fast path runs a small all-reduce without building a task or an execution,
// which would cost as much as the operation itself.
package fastpath

import "lccl/backends"

// A Provider is a [backends.Communicator] that has a fast path.
type Provider interface{ FastPath() Path }

// A Path runs an [backends.AllReduce] of contiguous buffers, with any
// op but [backends.PremulSum]. Ranks need not all take it.
type Path interface {
	// Limit returns the most bytes that the fast path takes, which may be 0.
	Limit() int
	// Publish begins collective seq, unless it returns false.
	Publish(seq uint64, dtype backends.DType, op backends.ReduceOp, in []byte) bool
	// Finish follows Publish, with the same in, and waits for a few microseconds at most. If it
	// returns false, it has written nothing, and the same operation must be the next to Start.
	Finish(out, in []byte) bool
}
