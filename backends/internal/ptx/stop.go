package ptx

import (
	"sync/atomic"
	"unsafe"

	"lccl/internal/cuda"
)

// A Stopper is the pinned memory of a Stop and a Release.
type Stopper struct{ memory cuda.Pinned }

type stopWords struct {
	stop    atomic.Uint32
	release atomic.Uint64
}

// NewStopper returns one that has stopped nothing. It and Free are called within [cuda.Device.Do].
func NewStopper() (*Stopper, error) {
	memory, err := cuda.AllocPinned(int(unsafe.Sizeof(stopWords{})))
	if err != nil {
		return nil, err
	}
	return &Stopper{memory}, nil
}

func (s *Stopper) words() *stopWords { return (*stopWords)(unsafe.Pointer(&s.memory.Bytes[0])) }

// Stop is for a kernel's argument.
func (s *Stopper) Stop() cuda.Pointer { return s.memory.Pointer }

// Release is for a kernel's argument.
func (s *Stopper) Release() cuda.Pointer {
	return s.memory.Pointer.Add(int(unsafe.Offsetof(stopWords{}.release)))
}

// Code returns why the kernels have stopped, or 0.
func (s *Stopper) Code() uint32 { return s.words().stop.Load() }

// Abort stops the kernels with a code, unless they have stopped, and releases their streams.
func (s *Stopper) Abort(code uint32) {
	s.words().stop.CompareAndSwap(0, code)
	s.words().release.Store(1)
}

// Free gives the memory back, once no kernel can use it. It may wait for all the device's work.
func (s *Stopper) Free() error { return s.memory.Free() }
