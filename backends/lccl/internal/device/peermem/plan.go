package peermem

import (
	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/internal/digest"
)

// A layout says how the ranks cut up their collectives. But for rank, it is the same on all.
type layout struct {
	rank, ranks, channels int
	// These are bytes.
	slot, minPiece, oneStep int
}

func (l *layout) slots() int       { return 2 * l.channels * l.ranks }
func (l *layout) stagingSize() int { return ptx.BoardSize + l.slots()*l.slot }

// Serves reports whether an [Engine] runs operations of a kind.
func Serves(kind backends.Kind) bool {
	switch kind {
	case backends.Barrier, backends.Broadcast, backends.AllReduce, backends.AllGather, backends.ReduceScatter:
		return true
	default:
		return false
	}
}

// plan fills in what c moves and combines, and returns how many channels it takes.
func (l *layout) plan(c *ptx.Collective, op *gpu.Op) (channels int) {
	c.Fingerprint = ptx.Fingerprint{
		Seq:   op.Seq,
		Call:  uint64(op.Kind) | uint64(op.DType)<<8 | uint64(op.Reduce)<<16 | uint64(op.Peer)<<32,
		Shape: op.Shape,
	}
	c.Rank, c.Ranks, c.Sources, c.SlotSize = int32(l.rank), int32(l.ranks), int32(l.ranks), l.slot
	c.Pattern, c.DType, c.Op, c.Factor = ptx.Move, op.DType, op.Reduce, op.Factor
	switch op.Kind {
	case backends.AllReduce:
		l.planAllReduce(c, op)
	case backends.Broadcast:
		l.planBroadcast(c, op)
	case backends.AllGather:
		l.planAllGather(c, op)
	case backends.ReduceScatter:
		c.Pattern, c.Combined = ptx.Combine, ptx.Span(op.Out)
		setParts(c, &c.Sends, op.InParts)
	default:
	}
	c.Piece = min(max(share(c.Longest, l.channels), l.minPiece), l.slot)
	return min(max((c.Longest+c.Piece-1)/c.Piece, 1), l.channels)
}

// share returns the size of all but the last parts, if size is cut into n parts that start on vectors.
func share(size, n int) int { return ((size+n-1)/n + ptx.Vector - 1) &^ (ptx.Vector - 1) }

// partOf returns the part of whole that rank combines in two steps. The last may be empty.
func (l *layout) partOf(whole gpu.Span, rank int) ptx.Span {
	return ptx.Span(whole.Piece(share(whole.Size, l.ranks), rank))
}

// Between two ranks, a second step would save nothing.
func (l *layout) takesTwoSteps(size int) bool { return l.ranks > 2 && size > l.oneStep }

// planTwoSteps has each rank combine its part of what the sources have, and pass that on to all.
func (l *layout) planTwoSteps(c *ptx.Collective, op *gpu.Op, sends, receives bool) {
	c.Pattern, c.Combined, c.Longest = ptx.CombineAndShare, l.partOf(op.Out, l.rank), l.partOf(op.Out, 0).Size
	for r := range l.ranks {
		if sends {
			c.Sends[r] = l.partOf(op.In, r)
		}
		if receives {
			c.Receives[r] = l.partOf(op.Out, r)
		}
	}
}

func (l *layout) planAllReduce(c *ptx.Collective, op *gpu.Op) {
	if c.Fingerprint.Count = uint64(op.In.Size); l.takesTwoSteps(op.In.Size) {
		l.planTwoSteps(c, op, true, true)
		return
	}
	c.Pattern, c.Combined, c.Longest = ptx.Combine, ptx.Span(op.Out), op.In.Size
	for r := range l.ranks {
		c.Sends[r] = ptx.Span(op.In)
	}
}

// offerPlace lets a large all_reduce in a window skip the staging, if the other ranks' tensors are in the same place.
func (l *layout) offerPlace(c *ptx.Collective, op *gpu.Op, locate Locator) {
	if op.In != op.Out || op.In.Size <= l.oneStep {
		return
	}
	if window, starts := locate(op.In); window != 0 {
		offset := op.In.Pointer - starts[l.rank]
		c.Place = ptx.Place{Window: window, Offset: int(offset)}
		c.Share = l.partOf(gpu.Span{Pointer: offset, Size: op.In.Size}, l.rank)
		copy(c.Windows[:], starts)
	}
}

func (l *layout) planBroadcast(c *ptx.Collective, op *gpu.Op) {
	root, size := op.Peer, op.Out.Size
	c.Fingerprint.Count, c.Longest = uint64(size), size
	switch {
	case l.takesTwoSteps(size):
		// The "or" of one source is a copy, of any type.
		c.FirstSource, c.Sources, c.DType, c.Op = int32(root), 1, backends.Uint8, backends.BOr
		l.planTwoSteps(c, op, l.rank == root, l.rank != root)
	case l.rank == root:
		for r := range l.ranks {
			if r != root {
				c.Sends[r] = ptx.Span(op.In)
			}
		}
	default:
		c.Receives[root] = ptx.Span(op.Out)
	}
}

func (l *layout) planAllGather(c *ptx.Collective, op *gpu.Op) {
	setParts(c, &c.Receives, op.OutParts)
	for r := range l.ranks {
		c.Sends[r] = ptx.Span(op.In)
	}
	if c.Sends[l.rank] == c.Receives[l.rank] {
		c.Sends[l.rank], c.Receives[l.rank] = ptx.Span{}, ptx.Span{}
	}
}

// setParts sets a side of c to parts, whose sizes all ranks must agree on.
func setParts(c *ptx.Collective, side *[ptx.MaxRanks]ptx.Span, parts []gpu.Span) {
	for r, part := range parts {
		side[r], c.Longest = ptx.Span(part), max(c.Longest, part.Size)
		c.Fingerprint.Count = digest.Of(c.Fingerprint.Count, part.Size)
	}
}
