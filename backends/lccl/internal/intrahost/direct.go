package intrahost

import (
	"encoding/binary"

	"lccl/backends"
	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/tuning"
)

// A large collective whose tensors are all in one symmetric window reads them in place.
//
// No rank knows that until the first round, so each stages its first chunk as usual, and says
// on its header where its tensors are. All then make the same choice. The kernel gets the same
// values in the same order either way, so the bits are the same.
//
// A rank writes only its own memory. Writing results into the others' is faster, but a rank
// that was stopped would then change their tensors after they had given up on it.
//
// Two rounds follow the last read: the first lets a rank return and reuse its memory, and
// the second shows that none gave up and did so sooner.
type direct struct {
	window *rma.Window
	// staged is the algorithm that was planned, and inPlace its twin.
	staged, inPlace func(*Lockstep) (bool, error)
	// ins and outs are each rank's tensors; outs only in an all-reduce.
	ins, outs [][]byte
}

// The words in the body of the first header.
const (
	wordWindow = 8 * iota // 0 if the rank's tensors are not in one
	wordIn
	wordOut
)

// offerDirect is called on all ranks or none, if they agree on an operation that has such a twin.
func (s *Lockstep) offerDirect() {
	op, d := s.op, &s.direct
	switch {
	case s.n == 1:
		return
	case op.Kind == backends.AllReduce && s.slotBytes > s.chunk: // in two steps
		d.inPlace = (*Lockstep).allReduceDirect
	case op.Kind == backends.ReduceScatter:
		d.inPlace = (*Lockstep).reduceScatterDirect
	case op.Kind == backends.AllGather:
		d.inPlace = (*Lockstep).allGatherDirect
	case op.Kind == backends.Broadcast:
		d.inPlace = (*Lockstep).broadcastDirect
	default:
		return
	}
	in, found := s.config.Symmetric(op.In.Flat())
	out, id := in, uint32(0)
	if op.Kind == backends.AllReduce {
		out, _ = s.config.Symmetric(op.Out.Flat())
	}
	if found && out.Window == in.Window {
		id, d.window = in.Window.ID(), in.Window
		d.staged, s.algorithm = s.algorithm, (*Lockstep).chooseDirect
	}
	body := s.bus.Draft.Headers[s.me].Body[:]
	binary.NativeEndian.PutUint64(body[wordWindow:], uint64(id))
	binary.NativeEndian.PutUint64(body[wordIn:], uint64(in.Offset))
	binary.NativeEndian.PutUint64(body[wordOut:], uint64(out.Offset))
}

func (s *Lockstep) chooseDirect() (bool, error) {
	d := &s.direct
	if s.turn == 0 {
		return d.staged(s)
	}
	s.algorithm = d.staged
	for _, header := range s.bus.Latest.Headers {
		if binary.NativeEndian.Uint64(header.Body[wordWindow:]) != uint64(d.window.ID()) {
			return d.staged(s)
		}
	}
	d.ins, d.outs = d.ins[:0], d.outs[:0]
	for r, header := range s.bus.Latest.Headers {
		size := s.op.In.Size()
		if s.op.Kind == backends.AllGather {
			size = s.outParts[r+1] - s.outParts[r]
		}
		d.ins = append(d.ins, d.window.Span(s.names[r], binary.NativeEndian.Uint64(header.Body[wordIn:]), size))
		d.outs = append(d.outs, d.window.Span(s.names[r], binary.NativeEndian.Uint64(header.Body[wordOut:]), size))
		if d.ins[r] == nil || d.outs[r] == nil {
			return false, backends.Faultf(backends.ErrMismatch, s.names[r:r+1], "rank %d has a tensor outside its window", s.names[r])
		}
	}
	if s.op.Kind != backends.ReduceScatter { // whose strided output goes by way of a cell
		s.chunk, s.chunks = s.tuning.DirectChunk, tuning.CeilDiv(s.chunk*s.chunks, s.tuning.DirectChunk)
	}
	s.uncached = s.op.Out.Size() >= s.tuning.Uncached // what a rank copies into, only its peers have read
	s.algorithm = d.inPlace
	return d.inPlace(s)
}

// closing reports whether a turn follows this one, if turn lastRead is the last to read a peer's memory.
func (s *Lockstep) closing(lastRead int) (bool, error) { return s.turn <= lastRead+1, nil }

// sourcesInPlace points the sources at this turn's chunk of this rank's part, and returns where that is in In.
func (s *Lockstep) sourcesInPlace() (offset, size int) {
	s.learnFactors()
	offset, size = s.piece(s.inParts[s.me], s.inParts[s.me+1], s.turn-1)
	for r, in := range s.direct.ins {
		s.sources[r] = in[offset:][:size]
	}
	return offset, size
}

// allReduceDirect has a chunk's owner reduce it in one turn, and the others copy it from there in the next.
func (s *Lockstep) allReduceDirect() (bool, error) {
	outs := s.direct.outs
	if s.n == 2 && s.turn >= 2 && s.turn <= s.chunks && s.uncached && s.stripes == 1 && cache.SharingIsDear {
		s.copyWhileReducing()
		return true, nil
	}
	for i := 1; i < s.n && s.turn >= 2 && s.turn <= s.chunks+1; i++ {
		owner := (s.me + i) % s.n
		offset, size := s.piece(s.inParts[owner], s.inParts[owner+1], s.turn-2)
		s.store(s.op.Out, offset, outs[owner][offset:][:size])
	}
	if s.turn <= s.chunks {
		offset, size := s.sourcesInPlace()
		s.reduce(outs[s.me][offset:][:size], nil)
	}
	return s.closing(s.chunks + 1)
}

// copyWhileReducing does both jobs of a pair's turn at once, since each alone leaves main memory half idle.
func (s *Lockstep) copyWhileReducing() {
	out, peer := s.direct.outs[s.me], 1-s.me
	theirs, copied := s.piece(s.inParts[peer], s.inParts[peer+1], s.turn-2)
	mine, reduced := s.sourcesInPlace()
	a, b, result := s.sources[0], s.sources[1], out[mine:][:reduced]
	cache.Weave(out[theirs:][:copied], s.direct.outs[peer][theirs:][:copied], a, b, s.tuning.DirectWeave, func(from, to int) {
		s.sources[0], s.sources[1] = a[from:to], b[from:to]
		s.kernel(result[from:to], nil, s.sources, s.factors)
	})
}

func (s *Lockstep) reduceScatterDirect() (bool, error) {
	if s.turn <= s.chunks {
		offset, size := s.sourcesInPlace()
		s.reduceInto(s.op.Out, offset-s.inParts[s.me], s.cellOf(s.bus.Draft, s.me, s.me, size), nil)
	}
	return s.closing(s.chunks)
}

func (s *Lockstep) allGatherDirect() (bool, error) {
	for i := 0; i < s.n && s.turn <= s.chunks; i++ {
		r := (s.me + i) % s.n
		offset, size := s.piece(s.outParts[r], s.outParts[r+1], s.turn-1)
		if from := offset - s.outParts[r]; r != s.me || !sameMemory(s.op.Out, offset, s.op.In, from, size) {
			s.store(s.op.Out, offset, s.direct.ins[r][from:][:size])
		}
	}
	return s.closing(s.chunks)
}

func (s *Lockstep) broadcastDirect() (bool, error) {
	if root := s.op.Peer; s.me != root && s.turn <= s.chunks {
		offset, size := s.piece(0, s.op.Out.Size(), s.turn-1)
		s.store(s.op.Out, offset, s.direct.ins[root][offset:][:size])
	}
	return s.closing(s.chunks)
}

// HasReadInPlace reports whether any collective has read the other ranks' tensors in a symmetric window.
// Results cannot show that.
func (s *Lockstep) HasReadInPlace() bool { return len(s.direct.ins) > 0 }
