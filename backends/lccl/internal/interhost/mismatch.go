package interhost

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/interhost/plan"
)

// disagreementWith has each side vouch for its host's ranks, which have agreed among themselves.
func (e *Executor) disagreementWith(leader int, theirs fingerprint.Fingerprint) error {
	var claims []fingerprint.Claim
	for _, r := range e.Placement.Neighbors(e.Rank) {
		claims = append(claims, fingerprint.Claim{Rank: r, Fingerprint: e.terms})
	}
	for _, r := range e.Placement.Neighbors(leader) {
		claims = append(claims, fingerprint.Claim{Rank: r, Fingerprint: theirs})
	}
	return fingerprint.Disagreement(claims, e.op.Seq, e.Placement.Size())
}

// findUnequalParts replaces an exchange whose balances do not add up. To find
// the pair of ranks that disagree, each tells each what it would have sent.
func (e *Executor) findUnequalParts() {
	exchange, n := e.plan, e.Placement.Size()
	length := func(part plan.Range) int64 { return int64(exchange.DType.Count(part.Size)) }
	mine, theirs := make([]int64, n), make([]int64, n)
	for r, part := range exchange.Sent {
		mine[r] = length(part)
	}
	lengths := backends.Op{Kind: backends.AllToAll, DType: backends.Int64, In: backends.Slice(mine), Out: backends.Slice(theirs)}
	e.load(plan.RequestOf(&lengths), lengths.In, lengths.Out)
	e.afterwards = func() error {
		for r, part := range exchange.Expected {
			if expected := length(part); theirs[r] != expected {
				return fingerprint.PairDisagreement(r, e.Rank, theirs[r], expected, exchange.DType)
			}
		}
		// The rank that has found it never joins this barrier: its report ends the wait.
		e.load(plan.RequestOf(&backends.Op{Kind: backends.Barrier}), backends.Buffer{}, backends.Buffer{})
		e.afterwards = func() error { return fingerprint.ErrUnequalParts }
		return nil
	}
}
