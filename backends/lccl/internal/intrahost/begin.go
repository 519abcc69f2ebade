package intrahost

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/workers"
)

// Begin plans op, which is to be checked by terms. Counts, if any, are shown in a
// mismatch; they are given only if the host has all the ranks.
func (s *Lockstep) Begin(op *backends.Op, terms fingerprint.Fingerprint, counts []int) error {
	s.op, s.terms, s.turn, s.waiting, s.stripes, s.home = op, terms, 0, false, 1, s.bus.Draft
	// An output that is also the input has just been read.
	s.uncached = op.Out.Size() >= s.tuning.Uncached && (op.Kind == backends.Broadcast || op.In != op.Out)
	if max(op.In.Size(), op.Out.Size()) >= s.tuning.Helped {
		s.stripes = 1 + s.idleCores()
	}
	for i, count := range counts {
		s.bus.Draft.Tables[s.me][i] = int64(count)
	}
	if s.Marks != 0 {
		s.bus.Draft.Tables[s.me][2*s.n] = int64(s.Marks)
	}
	switch op.Kind {
	case backends.Barrier:
		s.algorithm, s.inHeaders = (*Lockstep).barrier, true
	case backends.Broadcast:
		t, size := s.tuning, op.In.Size()
		s.planChunks((*Lockstep).broadcast, size, 1, t.Chunk(size, t.MinBroadcast, min(t.BroadcastChunk, s.n*s.cell)))
	case backends.AllGather:
		s.planAllGather()
	case backends.AllReduce, backends.Reduce, backends.ReduceScatter:
		s.planReduction()
	default:
		s.planExchange()
	}
	if s.published {
		s.turn, s.waiting, s.home, s.published = 1, true, s.bus.Latest, false
	}
	if s.inHeaders {
		return nil
	}
	if s.chunk*s.chunks >= s.tuning.Direct {
		s.offerDirect()
	}
	return s.bus.ReserveSlots(s.slotBytes)
}

// idleCores returns this rank's share of the cores that have nothing to do just now.
func (s *Lockstep) idleCores() int {
	if s.tuning.Helpers != nil {
		return s.tuning.Helpers(s.names[s.me])
	}
	cores := min(s.member.HostCores, workers.Quota())
	spare := min(s.config.Helpers, s.member.OwnCores-1, cores/s.n-1)
	if spare <= 0 {
		return 0
	}
	// The host's ranks have come, or soon will. Others' helpers may be among the busy already.
	return min(spare, max(cores-max(workers.Busy(), s.n), 0))
}
