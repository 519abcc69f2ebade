package lccl

import (
	"unsafe"

	"lccl/backends"
	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/kernels"
	"lccl/backends/lccl/internal/shm"
)

// A sprint is a one-step all-reduce of one chunk, without the state machine. It
// publishes what oneStep would, so a rank that sprints can meet one that does not.

// SprintLimit implements [backends.Sprinter].
func (c *communicator) SprintLimit() int {
	s := c.host
	if c.remote != nil {
		return 0
	}
	return min(s.tuning.oneStep/max(s.n-1, 1), s.tuning.minChunk, s.cell)
}

// A course is the last sprint that ran in one of the bus's rounds. The next is probably like it.
type course struct {
	call, count uint64
	size        int
	kernel      kernels.Kernel
	sources     [][]byte
	// This rank's memory in the round after.
	nextCard, nextSlot []byte
}

// layOut makes k the course of the Draft round, unless there is no memory for it.
func (s *lockstep) layOut(k *course, dtype backends.DType, op backends.ReduceOp, size int) bool {
	bus := s.bus
	if s.inCards = size <= shm.BodySize; s.inCards {
		k.nextCard, k.nextSlot = bus.Previous.Cards[s.me].Memory(size), nil
	} else if bus.ReserveSlots(size) == nil {
		k.nextCard, k.nextSlot = bus.Previous.Cards[s.me].Memory(0), bus.Previous.Slots[s.me][:size]
	} else {
		return false
	}
	k.call, k.count, k.size = callOf(backends.AllReduce, dtype, op, 0), uint64(dtype.Count(size)), size
	k.kernel, k.sources = kernels.For(dtype, op), k.sources[:0]
	for r := range s.n {
		k.sources = append(k.sources, s.area(bus.Draft, r)[:size])
	}
	return true
}

// SetOff implements [backends.Sprinter].
func (c *communicator) SetOff(seq uint64, dtype backends.DType, op backends.ReduceOp, in []byte) bool {
	s, draft := c.host, c.bus.Draft
	k := &s.courses[draft.Index]
	known := k.call == callOf(backends.AllReduce, dtype, op, 0) && k.size == len(in)
	if !c.health.isWell() || !known && !s.layOut(k, dtype, op, len(in)) {
		return false
	}
	copy(k.sources[s.me], in)
	c.bus.Open(shm.Fingerprint{Seq: uint32(seq), Call: k.call, Count: k.count})
	s.setOff = true
	return true
}

// Finish implements [backends.Sprinter].
func (c *communicator) Finish(out, in []byte) bool {
	s, bus := c.host, c.bus
	k := &s.courses[bus.Latest.Index]
	// The next operation's stores need not then wait for other cores.
	if cache.Claim(k.nextCard); k.nextSlot != nil {
		cache.Claim(k.nextSlot)
	}
	if !bus.SpinUntilAlike() {
		return false
	}
	published := k.sources[s.me]
	if !isAskew(out, in) {
		k.sources[s.me] = in // see [shm.Bus]
	}
	k.kernel(out, nil, k.sources, nil)
	k.sources[s.me] = published
	s.agreed, s.setOff = fromBus(bus.Terms), false
	return true
}

// isAskew reports whether two slices of one length overlap without being the same.
func isAskew(a, b []byte) bool {
	distance := int(uintptr(unsafe.Pointer(unsafe.SliceData(a))) - uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	return distance != 0 && -len(a) < distance && distance < len(a)
}
