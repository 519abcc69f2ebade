// Package library is a small binding of NVSHMEM's host library, which it opens at first use.
//
// NVSHMEM's calls must take turns, and those that all PEs make together can neither time out
// nor be cancelled. So those run on a thread that can be left behind, after which the
// library is broken, and every call returns the cause.
package library

// #cgo LDFLAGS: -ldl
// #include "library.h"
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"lccl/backends"
	"lccl/internal/cuda"
)

const soname = "libnvshmem_host.so.3"

// A Library is the process's NVSHMEM. Its methods may be called from any goroutine.
type Library struct {
	Version string
	// Lacks names a function that the library would need for teams, or is empty.
	Lacks string

	reductions map[Call]*C.nvs_reduction

	turn  chan struct{}
	whole context.Context // ends when the library is broken
	end   context.CancelCauseFunc
}

// Break refuses all later calls, for a cause that has left NVSHMEM in no state to take them.
func (l *Library) Break(cause error) {
	l.end(fmt.Errorf("NVSHMEM cannot be used again in this process, since it failed: %s", cause.Error()))
}

func (l *Library) call(f func()) error {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
		if l.whole.Err() == nil {
			f()
			return nil
		}
	case <-l.whole.Done():
	}
	return context.Cause(l.whole)
}

// try is call, for a function that can fail.
func (l *Library) try(f func() error) (err error) {
	if refusal := l.call(func() { err = f() }); refusal != nil {
		return refusal
	}
	return err
}

// together makes a call that waits for all PEs. The library breaks if that fails, or ctx ends first.
func (l *Library) together(ctx context.Context, device *cuda.Device, what string, f func() error) (err error) {
	done := make(chan error, 1)
	go func() { done <- device.Do(func() error { return l.try(f) }) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = fmt.Errorf("while waiting for NVSHMEM to %s: %w", what, context.Cause(ctx))
		if ctx.Err() == context.DeadlineExceeded {
			err = backends.Faultf(backends.ErrTimeout, nil, "waited for NVSHMEM to %s", what)
		}
	}
	if err != nil {
		l.Break(err)
	}
	return err
}

// A Status says how far NVSHMEM has started.
type Status int

// The statuses, but for the one that a failed start leaves.
const (
	Unstarted Status = C.NVS_STATUS_NOT_INITIALIZED
	Ready     Status = C.NVS_STATUS_IS_INITIALIZED
	// Sharing and SharingByMPS are ready too, with PEs that share a GPU.
	Sharing      Status = C.NVS_STATUS_LIMITED_MPG
	SharingByMPS Status = C.NVS_STATUS_FULL_MPG
)

// Usable reports whether NVSHMEM takes calls. Until then most of them end the process.
func (s Status) Usable() bool { return s == Ready || s == Sharing || s == SharingByMPS }

// A State is the process's place in its world. PE and PEs are 0 unless Status is usable.
type State struct {
	Status  Status
	PE, PEs int
}

// State asks NVSHMEM for it.
func (l *Library) State() (s State, err error) {
	err = l.call(func() {
		if s.Status = Status(C.nvs_nvshmemx_init_status()); s.Status.Usable() {
			s.PE, s.PEs = int(C.nvs_nvshmem_my_pe()), int(C.nvs_nvshmem_n_pes())
		}
	})
	return s, err
}

// An ID lets the PEs of a new world find each other.
type ID [C.sizeof_nvs_uniqueid]byte

func failed(call string, result C.int) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%w: %s returned %d; NVSHMEM_DEBUG=INFO says why", backends.ErrSystem, call, result)
}

// Configure sets those of NVSHMEM's variables that lccl depends on, unless the user has.
// NVSHMEM reads them once, at the first NewID or Start.
func Configure(sharesGPU bool) {
	// Otherwise it loads NCCL, and makes a communicator for each team. That takes memory and
	// seconds, cannot be aborted, and would run the collectives that were asked of NVSHMEM.
	cuda.DefaultEnv("NVSHMEM_DISABLE_NCCL", "1")
	if sharesGPU {
		// It does not look whether PEs share a GPU before it adds each one's to a multicast group.
		cuda.DefaultEnv("NVSHMEM_DISABLE_NVLS", "1")
	}
}

// NewID is for PE 0.
func (l *Library) NewID() (ID, error) {
	var id C.nvs_uniqueid
	err := l.try(func() error { return failed("nvshmemx_get_uniqueid", C.nvs_new_id(&id)) })
	return *(*ID)(unsafe.Pointer(&id)), err
}

// Start makes the process a PE of a new world, on device.
func (l *Library) Start(ctx context.Context, device *cuda.Device, id ID, pe, pes int) error {
	return l.together(ctx, device, "start", func() error {
		var own C.nvs_uniqueid
		*(*ID)(unsafe.Pointer(&own)) = id
		if err := failed("nvshmemx_hostlib_init_attr", C.nvs_start(&own, C.int(pe), C.int(pes))); err != nil {
			return err
		}
		// It reports success even if it could not set up the GPU.
		if status := Status(C.nvs_nvshmemx_init_status()); !status.Usable() {
			return fmt.Errorf("%w: NVSHMEM could not set up the GPU, and has status %d; NVSHMEM_DEBUG=INFO says why",
				backends.ErrSystem, status)
		}
		return nil
	})
}

// Retain keeps the world that other code has started from ending when that code finalizes it.
func (l *Library) Retain(ctx context.Context, device *cuda.Device) error {
	return l.together(ctx, device, "share its world", func() error {
		return failed("nvshmemx_hostlib_init_attr", C.nvs_nvshmemx_hostlib_init_attr(0, nil))
	})
}

// Finalize is called by all PEs. It undoes Start or Retain, and ends the world unless other code has
// started it too. It waits for all the device's work, and NVSHMEM exits if the device has failed.
func (l *Library) Finalize(ctx context.Context, device *cuda.Device) error {
	return l.together(ctx, device, "finalize", func() error {
		C.nvs_nvshmemx_hostlib_finalize()
		return nil
	})
}

// Alloc is called by all PEs. It returns symmetric memory, or 0 if there is not enough.
func (l *Library) Alloc(ctx context.Context, device *cuda.Device, size int) (cuda.Pointer, error) {
	allocated := make(chan C.nvs_pointer, 1)
	err := l.together(ctx, device, "allocate", func() error {
		allocated <- C.nvs_nvshmem_malloc(C.size_t(size)) // nvshmem_calloc exits where this returns null
		return nil
	})
	if err != nil {
		return 0, err
	}
	return cuda.Pointer(<-allocated), nil
}

// Mapped returns where this process's kernels can reach pe's copy of symmetric memory, or 0.
func (l *Library) Mapped(p cuda.Pointer, pe int) (mapped cuda.Pointer, err error) {
	err = l.call(func() { mapped = cuda.Pointer(C.nvs_nvshmem_ptr(C.nvs_pointer(p), C.int(pe))) })
	return mapped, err
}

// Put copies to pe's symmetric memory. Unless that is mapped, from must be symmetric too.
// Like the methods that follow, it is called within [cuda.Device.Do].
func (l *Library) Put(s cuda.Stream, to, from cuda.Pointer, size, pe int) error {
	return l.call(func() {
		C.nvs_nvshmemx_putmem_on_stream(C.nvs_pointer(to), C.nvs_pointer(from), C.size_t(size), C.int(pe), C.nvs_stream(s))
	})
}

// Get copies from pe's symmetric memory. Unless that is mapped, to must be symmetric too.
func (l *Library) Get(s cuda.Stream, to, from cuda.Pointer, size, pe int) error {
	return l.call(func() {
		C.nvs_nvshmemx_getmem_on_stream(C.nvs_pointer(to), C.nvs_pointer(from), C.size_t(size), C.int(pe), C.nvs_stream(s))
	})
}

// Signal updates a uint64 in pe's symmetric memory.
func (l *Library) Signal(s cuda.Stream, at cuda.Pointer, value uint64, update backends.Update, pe int) error {
	op := C.int(C.NVS_SIGNAL_SET)
	if update == backends.Add {
		op = C.NVS_SIGNAL_ADD
	}
	return l.call(func() {
		C.nvs_nvshmemx_signal_op_on_stream(C.nvs_pointer(at), C.uint64_t(value), op, C.int(pe), C.nvs_stream(s))
	})
}

// Quiet holds back the stream until its earlier puts and signals have arrived.
func (l *Library) Quiet(s cuda.Stream) error {
	return l.call(func() { C.nvs_nvshmemx_quiet_on_stream(C.nvs_stream(s)) })
}
