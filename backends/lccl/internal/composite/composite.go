// Package composite has the operations that are made of several collectives: a sparse
// all-reduce, and the comparison of ranks whose data go another way.
//
// Each part carries the whole operation's fingerprint. Like any collective,
// one runs at a time, on whichever goroutine advances it.
package composite

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/membership"
)

// A Runner starts composite operations on one rank.
type Runner struct {
	Rank, Size int
	Health     *membership.Health
	// Start begins one collective, which is checked by terms. Counts, if any, are shown in a mismatch.
	Start func(op *backends.Op, terms fingerprint.Fingerprint, counts []int) (backends.Execution, error)

	sparse *sparseExecution // the one that is running
}

// Close frees the memory of an operation that never ended.
func (c *Runner) Close() {
	if c.sparse != nil {
		c.sparse.release()
	}
}
