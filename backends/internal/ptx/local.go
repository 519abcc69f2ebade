package ptx

import (
	"time"

	"lccl/backends"
	"lccl/internal/cuda"
)

const (
	// Vector is the widest access, in bytes. Addresses that are multiples of it are the fastest.
	Vector = 16
	// residentBlocks is the most blocks for which the kernels' launch bounds leave room in a multiprocessor.
	residentBlocks = 2
	// loadsAhead is how many vectors a thread of a copy loads at once.
	loadsAhead = 4
	// commandBlocks have enough loads under way to fill the bus to the host.
	commandBlocks = 8
	// maxSources keeps the sums of an integer Avg from wrapping.
	maxSources = 1 << 30
)

// blocksFor returns a grid that gives each thread some bytes of size, or else fills the device once.
func (k *Kernels) blocksFor(size, bytesPerThread int) int {
	return min((size-1)/(k.threads*bytesPerThread)+1, residentBlocks*k.processors)
}

// partsOf returns the type that stands for dtype in a kernel.
func partsOf(dtype backends.DType) backends.DType {
	switch dtype {
	case backends.Complex32:
		return backends.Float16
	case backends.Complex64:
		return backends.Float32
	case backends.Complex128:
		return backends.Float64
	default:
		return dtype
	}
}

// A Reduction combines Sources runs of Size bytes in order, with the very bits that
// [backends.ReduceOp] defines. Run i starts at From + i*Stride. To may be one of them.
type Reduction struct {
	To, From     cuda.Pointer
	Stride, Size int
	// For PremulSum, run i's factor is the float64 in device memory at Factors + i*FactorStride.
	Factors      cuda.Pointer
	FactorStride int
	// Stop may be 0.
	Stop    cuda.Pointer
	Sources int32
	DType   backends.DType
	Op      backends.ReduceOp
}

// Reduce launches r.
func (k *Kernels) Reduce(s cuda.Stream, r Reduction) error {
	if !r.DType.Supports(r.Op) {
		return backends.Faultf(backends.ErrUnsupported, nil, "%v cannot be reduced with %v", r.DType, r.Op)
	}
	r.DType = partsOf(r.DType)
	switch {
	case r.Size == 0:
		return nil
	case r.Size < 0 || r.Sources < 1 || r.Sources > maxSources:
		return invalidf("cannot reduce %d sources of %d bytes", r.Sources, r.Size)
	case (int(r.To|r.From)|r.Stride|r.Size)%r.DType.Size() != 0:
		return invalidf("a reduction's memory is not aligned to its %v elements", r.DType)
	case r.Op == backends.PremulSum && (r.Factors == 0 || (int(r.Factors)|r.FactorStride)%8 != 0):
		return invalidf("%v needs factors that are aligned to 8 bytes", r.Op)
	}
	kernel := k.reduceWords
	if r.DType.Size() == 1 {
		kernel = k.reduceBytes
	}
	return cuda.Launch(s, kernel, k.blocksFor(r.Size, Vector), k.threads, &r)
}

// A Copy moves Size bytes between device or pinned memory that does not overlap, at any alignment.
// If Stop, which may be 0, is set while it runs, it may copy any part of them.
type Copy struct {
	To, From cuda.Pointer
	Size     int
	Stop     cuda.Pointer
	// Release applies if it has not copied them all.
	Release cuda.Pointer
}

// Copy launches c.
func (k *Kernels) Copy(s cuda.Stream, c Copy) error {
	if c.Size < 0 {
		return invalidf("cannot copy %d bytes", c.Size)
	}
	if c.Size == 0 || c.To == c.From {
		return nil
	}
	return cuda.Launch(s, k.copy, k.blocksFor(c.Size, loadsAhead*Vector), k.threads, &c)
}

// Commands are copies that the host chooses after their launch. They have Count tickets, from First on.
//
// For each ticket, a block waits until the uint64 Ordered has reached it, makes its share of the
// moves on its form, and stores the ticket in its own uint64 of the array Done. However the
// block ends, it leaves the last ticket there. If a wait outlasts Timeout, it sets Stop to 1.
//
// A ticket's form is at Forms + ticket%Ring*FormSize. It has a count and that many moves, each a
// target, a source and a size, all of 8 bytes. The moves are made in any order.
type Commands struct {
	First, Count         uint64
	Ordered, Done, Forms cuda.Pointer
	FormSize, Ring       int
	Timeout              time.Duration
	Stop                 cuda.Pointer
	// Release applies if it has set Stop.
	Release cuda.Pointer
}

// CommandBlocks is how many blocks run [Commands].
func (k *Kernels) CommandBlocks() int { return min(commandBlocks, k.processors) }

// Commands launches e.
func (k *Kernels) Commands(s cuda.Stream, e Commands) error {
	return cuda.Launch(s, k.commands, k.CommandBlocks(), k.threads, &e)
}

// A Signal updates the uint64 At by Value. Whoever sees that also sees the stream's earlier writes.
// An Add to host memory, or to a peer's without NVLink, may not be atomic with others' updates.
type Signal struct {
	At    cuda.Pointer
	Value uint64
	// Stop may be 0.
	Stop   cuda.Pointer
	Update backends.Update
}

// Signal launches signal.
func (k *Kernels) Signal(s cuda.Stream, signal Signal) error {
	if signal.At%8 != 0 || signal.Update != backends.Set && signal.Update != backends.Add {
		return invalidf("cannot make update %d to a signal at %#x", signal.Update, signal.At)
	}
	return cuda.Launch(s, k.signal, 1, 1, &signal)
}

// A Wait holds back its stream until the uint64 At is at least Value, or Stop is set. If Timeout
// passes first, it sets Stop to Code, which is not 0: that tells the host, and stops later kernels.
type Wait struct {
	At      cuda.Pointer
	Value   uint64
	Timeout time.Duration
	Stop    cuda.Pointer
	Code    uint32
	// Release applies if it ends without the value.
	Release cuda.Pointer
}

// Wait launches w.
func (k *Kernels) Wait(s cuda.Stream, w Wait) error {
	if w.At%8 != 0 || w.Timeout <= 0 || w.Stop == 0 || w.Code == 0 {
		return invalidf("a wait needs an aligned signal, a timeout, a stop flag and a code: %+v", w)
	}
	return cuda.Launch(s, k.wait, 1, 1, &w)
}

// A Tally adds 1 to the uint64 Count. If Allowed is not 0, it then holds back its stream until the uint64 there
// has reached the count. That has no timeout: if Stop is set instead, the kernel fails, and the context with it.
type Tally struct{ Count, Allowed, Stop cuda.Pointer }

// Tally launches t.
func (k *Kernels) Tally(s cuda.Stream, t Tally) error { return cuda.Launch(s, k.tally, 1, 1, &t) }
