package lccl

import (
	"fmt"
	"slices"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/ranks"
)

// A fingerprint is what all ranks must agree on about a collective.
type fingerprint struct {
	seq   uint32 // the low bits of the operation's number
	call  uint64 // the kind, dtype, reduce op and root
	count uint64 // of elements
	shape uint64 // a digest of the rest
}

// unevenParts stands for the count of an operation whose parts differ in length.
const unevenParts = 1<<64 - 1

// fromCallback is the bit of a fingerprint's call for [backends.Op.FromCallback].
const fromCallback = 1 << 24

// fingerprintOf returns op's fingerprint, and its parts' lengths if the
// fingerprint has only a digest of them.
func fingerprintOf(op *backends.Op) (f fingerprint, counts []int) {
	f.seq = uint32(op.Seq)
	f.call = callOf(op.Kind, op.DType, op.Reduce, op.Peer)
	if op.FromCallback {
		f.call |= fromCallback
	}
	f.shape = op.Shape
	switch op.Kind {
	case backends.Broadcast, backends.AllReduce, backends.Reduce:
		f.count = uint64(op.In.Len())
	case backends.AllGather:
		f.count, counts = uint64(op.In.Len()), op.OutCounts
	case backends.ReduceScatter:
		f.count, counts = uint64(op.Out.Len()), op.InCounts
	case backends.SparseAllReduce:
		f.count = uint64(op.Sparse.Width)
	default:
		// No rank knows all the parts of a gather, scatter or all-to-all. They are compared pair by pair.
	}
	if counts == nil || slices.Min(counts) == slices.Max(counts) {
		return f, nil
	}
	f.count, f.shape = unevenParts, digest.Of(op.Shape, counts...)
	return f, counts
}

func callOf(kind backends.Kind, dtype backends.DType, reduce backends.ReduceOp, root int) uint64 {
	return uint64(kind) | uint64(dtype)<<8 | uint64(reduce)<<16 | uint64(root)<<32
}

func (f fingerprint) kind() backends.Kind { return backends.Kind(f.call) }

// name returns, for instance, "all_reduce #41". Near is any nearby operation's full number.
func (f fingerprint) name(near uint64) string {
	seq := near + uint64(int32(f.seq-uint32(near)))
	if seq == 0 { // the engine's own operations have no number
		return "connecting"
	}
	return fmt.Sprintf("%v #%d", f.kind(), seq)
}

// A claim is one rank's account of a collective.
type claim struct {
	rank int
	fingerprint
	counts []int64 // the parts' lengths, where they are uneven and known
}

func (c claim) describe(near uint64) string {
	text := c.name(near)
	dtype, reduce := backends.DType(c.call>>8), backends.ReduceOp(c.call>>16)
	switch kind := c.kind(); {
	case kind == backends.Barrier:
	case kind == backends.Gather || kind == backends.Scatter || kind == backends.AllToAll:
		text += fmt.Sprintf(" of %v", dtype)
	case kind == backends.SparseAllReduce:
		text += fmt.Sprintf(" of rows of %d %v", c.count, dtype)
	case c.count == unevenParts && c.counts != nil:
		text += fmt.Sprintf(" of parts of %v %v", c.counts, dtype)
	case c.count == unevenParts:
		text += fmt.Sprintf(" of uneven parts of %v", dtype)
	case kind == backends.AllGather || kind == backends.ReduceScatter:
		text += fmt.Sprintf(" of parts of %d %v", c.count, dtype)
	default:
		text += fmt.Sprintf(" of %d %v", c.count, dtype)
	}
	if reduce != 0 {
		text += fmt.Sprintf(" with %v", reduce)
	}
	switch c.kind() {
	case backends.Broadcast, backends.Reduce, backends.Gather, backends.Scatter:
		text += fmt.Sprintf(" and root %d", c.call>>32)
	default:
	}
	if c.call&fromCallback != 0 {
		text += ", from a callback that has no fixed place in the group's order"
	}
	return text
}

// disagreement returns the error for claims that are not all alike. It blames
// those that differ from the commonest, if most of the size ranks are seen to
// share that. If not, either side may be the one that is wrong.
func disagreement(claims []claim, near uint64, size int) error {
	slices.SortFunc(claims, func(a, b claim) int { return a.rank - b.rank })
	votes := map[fingerprint]int{}
	for _, c := range claims {
		votes[c.fingerprint]++
	}
	usual := slices.MaxFunc(claims, func(a, b claim) int { return votes[a.fingerprint] - votes[b.fingerprint] })
	odd := slices.DeleteFunc(slices.Clone(claims), func(c claim) bool { return c.fingerprint == usual.fingerprint })
	var culprits []int
	for _, c := range odd {
		culprits = append(culprits, c.rank)
	}

	theirs, ours := odd[0].describe(near), usual.describe(near)
	if theirs == ours {
		ours = "the same with tensors of other shapes"
	}
	detail := fmt.Sprintf("rank %d called %s, but rank %d called %s", odd[0].rank, theirs, usual.rank, ours)
	if len(odd) > 1 {
		detail += fmt.Sprintf(" (%s differ from rank %d)", ranks.List(culprits), usual.rank)
	}
	if 2*votes[usual.fingerprint] <= size {
		culprits = append(culprits, usual.rank)
		slices.Sort(culprits)
	}
	return &backends.Fault{Class: backends.ErrMismatch, Ranks: culprits, Detail: detail}
}

// pairDisagreement returns the error for a part whose two ends give different lengths.
func pairDisagreement(from, to int, sent, expected int64, dtype backends.DType) error {
	return backends.Faultf(backends.ErrMismatch, slices.Compact([]int{min(from, to), max(from, to)}),
		"rank %d sends %d %v to rank %d, which expects %d", from, sent, dtype, to, expected)
}
