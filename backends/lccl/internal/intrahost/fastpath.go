package intrahost

import (
	"unsafe"

	"lccl/backends"
	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/kernels"
	"lccl/backends/lccl/internal/shm"
)

// The fast path is a one-step all-reduce of one chunk, without the state machine. It
// publishes what oneStep would, so a rank that takes it can meet one that does not.

// Limit implements [fastpath.Path].
func (s *Lockstep) Limit() int {
	if s.n < s.size {
		return 0
	}
	return min(s.tuning.OneStep/max(s.n-1, 1), s.tuning.MinChunk, s.cell)
}

// A layout is that of the last operation that took the fast path in one of the bus's rounds. The next is probably like it.
type layout struct {
	call, count uint64
	size        int
	kernel      kernels.Kernel
	sources     [][]byte
	// This rank's memory in the round after.
	nextHeader, nextSlot []byte
}

// layOut makes k the layout of the Draft round, unless there is no memory for it.
func (s *Lockstep) layOut(k *layout, dtype backends.DType, op backends.ReduceOp, size int) bool {
	bus := s.bus
	if s.inHeaders = size <= shm.BodySize; s.inHeaders {
		k.nextHeader, k.nextSlot = bus.Previous.Headers[s.me].Memory(size), nil
	} else if bus.ReserveSlots(size) == nil {
		k.nextHeader, k.nextSlot = bus.Previous.Headers[s.me].Memory(0), bus.Previous.Slots[s.me][:size]
	} else {
		return false
	}
	k.call, k.count, k.size = fingerprint.CallOf(backends.AllReduce, dtype, op, 0), uint64(dtype.Count(size)), size
	k.kernel, k.sources = kernels.For(dtype, op), k.sources[:0]
	for r := range s.n {
		k.sources = append(k.sources, s.area(bus.Draft, r)[:size])
	}
	return true
}

// Publish implements [fastpath.Path].
func (s *Lockstep) Publish(seq uint64, dtype backends.DType, op backends.ReduceOp, in []byte) bool {
	draft := s.bus.Draft
	k := &s.layouts[draft.Index]
	known := k.call == fingerprint.CallOf(backends.AllReduce, dtype, op, 0) && k.size == len(in)
	if !s.health.IsWell() || !known && !s.layOut(k, dtype, op, len(in)) {
		return false
	}
	copy(k.sources[s.me], in)
	s.bus.Open(shm.Fingerprint{Seq: uint32(seq), Call: k.call, Count: k.count})
	s.published = true
	return true
}

// Finish implements [fastpath.Path].
func (s *Lockstep) Finish(out, in []byte) bool {
	bus := s.bus
	k := &s.layouts[bus.Latest.Index]
	// The next operation's stores need not then wait for other cores.
	if cache.Claim(k.nextHeader); k.nextSlot != nil {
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
	s.agreed, s.published = fingerprint.Fingerprint(bus.Terms), false
	return true
}

// isAskew reports whether two slices of one length overlap without being the same.
func isAskew(a, b []byte) bool {
	distance := int(uintptr(unsafe.Pointer(unsafe.SliceData(a))) - uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	return distance != 0 && -len(a) < distance && distance < len(a)
}
