package nvshmem

import (
	"iter"
	"math"
	"slices"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// In each step of a collective a rank makes all its offers before it waits
// for any, and those need only the step before. So no ranks wait in a circle.

// collective returns the plan for op, which holds nothing that op points to.
func (e *engine) collective(op *gpu.Op) plan {
	l := &e.arena.collectives
	ins, outs := slices.Clone(op.InParts), slices.Clone(op.OutParts)
	how := reduction{op.DType, op.Reduce, op.Factor}
	// only returns parts that are empty but for the root's.
	only := func(s gpu.Span) []gpu.Span {
		parts := make([]gpu.Span, e.size())
		parts[op.Peer] = s
		return parts
	}
	switch op.Kind {
	case backends.Broadcast:
		return l.spread(only(op.In)[e.rank], only(op.Out))
	case backends.AllGather:
		return l.spread(op.In, outs)
	case backends.Gather, backends.Scatter, backends.AllToAll:
		return l.exchange(ins, outs)
	case backends.Reduce:
		return l.combine(only(op.In), only(op.Out)[e.rank], how)
	case backends.ReduceScatter:
		return l.combine(ins, op.Out, how)
	case backends.AllReduce:
		if op.In.Size <= l.pieceSize() {
			return l.combine(slices.Repeat([]gpu.Span{op.In}, e.size()), op.Out, how)
		}
		outs = share(op.Out, e.size())
		return l.combine(share(op.In, e.size()), outs[e.rank], how).then(l.spread(outs[e.rank], outs))
	default:
		return once(l.barrier)
	}
}

// share cuts s into parts of whole vectors, of which no element straddles two.
func share(s gpu.Span, ranks int) []gpu.Span {
	parts, size := make([]gpu.Span, ranks), gpu.Pieces(ranks*ptx.Vector, s)*ptx.Vector
	for r := range parts {
		parts[r] = s.Piece(size, r)
	}
	return parts
}

// peers yields the other ranks from the next one on, so that not all turn to the same one at once.
func (l *channel) peers() iter.Seq[int] {
	return func(yield func(int) bool) {
		ranks := len(l.mapped)
		for i := 1; i < ranks && yield((l.rank+i)%ranks); {
			i++
		}
	}
}

// barrier also completes the puts before it, as NVSHMEM's own does.
func (l *channel) barrier(s *launcher) {
	if s.engine.unmapped > 0 {
		s.quiet()
	}
	l.reclaimAll(s)
	for peer := range l.peers() {
		l.offer(s, peer)
	}
	for peer := range l.peers() {
		l.take(s, peer, gpu.Span{}, 0, 0)
	}
}

// spread copies each rank's in to its part of every rank's outs. A piece fills the whole outbox.
func (l *channel) spread(in gpu.Span, outs []gpu.Span) plan {
	size := len(outs) * l.slotSize
	return plan{gpu.Pieces(size, outs...), func(s *launcher, i int) {
		if mine := in.Piece(size, i); mine.Size > 0 {
			l.reclaimAll(s)
			s.copy(l.at(l.outbox), mine)
			for peer := range l.peers() {
				l.offer(s, peer)
			}
			s.copy(outs[l.rank].Piece(size, i).Pointer, mine)
		}
		for peer := range l.peers() {
			if theirs := outs[peer].Piece(size, i); theirs.Size > 0 {
				l.take(s, peer, theirs, l.outbox, l.inboxSlot(0))
			}
		}
	}}
}

// exchange copies part j of rank i's ins to part i of rank j's outs.
func (l *channel) exchange(ins, outs []gpu.Span) plan {
	size := l.pieceSize()
	return plan{max(gpu.Pieces(size, ins...), gpu.Pieces(size, outs...)), func(s *launcher, i int) {
		l.reclaimAll(s)
		for peer := range l.peers() {
			if mine := ins[peer].Piece(size, i); mine.Size > 0 {
				s.copy(l.at(l.slot(peer)), mine)
				l.offer(s, peer)
			}
		}
		s.copy(outs[l.rank].Piece(size, i).Pointer, ins[l.rank].Piece(size, i))
		for peer := range l.peers() {
			if theirs := outs[peer].Piece(size, i); theirs.Size > 0 {
				l.take(s, peer, theirs, l.slot(l.rank), l.inboxSlot(peer))
			}
		}
	}}
}

type reduction struct {
	dtype  backends.DType
	op     backends.ReduceOp
	factor float64
}

// combine reduces part j of every rank's ins into rank j's out, in rank order.
func (l *channel) combine(ins []gpu.Span, out gpu.Span, how reduction) plan {
	size := l.pieceSize()
	return plan{gpu.Pieces(size, ins...), func(s *launcher, i int) {
		fill := func(slot cuda.Pointer, from gpu.Span) {
			if how.op == backends.PremulSum {
				s.set(slot, math.Float64bits(how.factor))
			}
			s.copy(slot.Add(headerSize), from)
		}
		l.reclaimAll(s)
		for peer := range l.peers() {
			if mine := ins[peer].Piece(size, i); mine.Size > 0 {
				fill(l.at(l.slot(peer)), mine)
				l.offer(s, peer)
			}
		}
		result := out.Piece(size, i)
		if result.Size == 0 {
			return
		}
		fill(l.inboxSlot(l.rank), ins[l.rank].Piece(size, i))
		for peer := range l.peers() {
			slot := gpu.Span{Pointer: l.inboxSlot(peer), Size: headerSize + result.Size}
			l.take(s, peer, slot, l.slot(l.rank), slot.Pointer)
		}
		s.reduce(ptx.Reduction{
			To: result.Pointer, From: l.inboxSlot(0).Add(headerSize), Stride: l.slotSize, Size: result.Size,
			Factors: l.inboxSlot(0), FactorStride: l.slotSize, Sources: int32(len(ins)), DType: how.dtype, Op: how.op,
		})
	}}
}
