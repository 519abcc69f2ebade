package processgroup

import (
	"slices"

	"lccl/backends"
	"lccl/internal/recorder"
)

// NoSource lets a rank take part in a [Permute] without receiving.
const NoSource = -1

// Permute is a collective in which in goes to each of targets, and out comes from source. Ranks
// that disagree about who sends to whom, or how much, are a mismatch.
//
// With no target in is not touched, nor is out with [NoSource]. Either may then be the
// zero Buffer, but not both, as all ranks must agree on the dtype.
func Permute(out Buffer, source int, in Buffer, targets ...int) Request {
	return Request{
		op:    backends.Op{Kind: backends.AllToAll, In: in, Out: out, Shape: permuteShape},
		label: recorder.Permute, route: &route{source, slices.Clone(targets)},
	}
}

// A route is laid out once the group's size is known.
type route struct {
	source  int
	targets []int
}

// layOut makes op an all-to-all whose parts are empty but for the source's and the targets'.
func (r *route) layOut(op *backends.Op, rank, size int) (err error) {
	in, out := op.In, op.Out
	if r.source != NoSource && (r.source < 0 || r.source >= size) {
		return invalidf("invalid source rank %d: the group has ranks 0 to %d", r.source, size-1)
	}
	op.InCounts, op.OutCounts = make([]int, size), make([]int, size)
	chosen := make([]bool, size)
	for _, target := range r.targets {
		switch {
		case target < 0 || target >= size:
			return invalidf("invalid target rank %d: the group has ranks 0 to %d", target, size-1)
		case chosen[target]:
			return invalidf("rank %d is a target twice", target)
		}
		chosen[target], op.InCounts[target] = true, in.Len()
	}
	if chosen[rank] != (r.source == rank) {
		return invalidf("rank %d must be its own source if, and only if, it is one of its targets", rank)
	}
	if r.source == NoSource {
		op.Out = emptied(out, in)
	} else {
		op.OutCounts[r.source] = out.Len()
	}
	if len(r.targets) == 0 {
		op.In = emptied(in, out)
	} else {
		op.In, err = backends.Join(slices.Repeat([]Buffer{in}, len(r.targets))...)
	}
	return err
}

// emptied returns no elements of b, or of other if b is absent.
func emptied(b, other Buffer) Buffer {
	if b.DType() == 0 {
		b = other
	}
	return b.Section(0, 0)
}
