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
