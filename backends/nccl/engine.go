package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/bug"
	"lccl/internal/cuda"
	"lccl/internal/poll"
)

// An engine is an NCCL communicator. NCCL's calls block, so each that may wait for another rank
// runs on a goroutine of its own, which no caller waits for without limit, and which an abort releases.
type engine struct {
	library    *libnccl.Library
	device     *cuda.Device
	rank, size int
	config     libnccl.Config
	// splittable is the same on all ranks.
	splittable bool
	// token is what a barrier reduces. Its value means nothing.
	token cuda.Pointer

	// comm is set before the engine is used, unless it fails to connect.
	comm *libnccl.Comm

	// mu is held for each call on comm, and guards what follows.
	mu sync.Mutex
	// freed is set when freeing comm begins, and damaged once a call on it has failed.
	freed, damaged bool
	// captured is set once a CUDA graph has used comm.
	captured bool
	// child is set while comm is being split or shrunk, and stays set if that fails.
	child *libnccl.Comm
	group libnccl.Group
	// connected has routes that have been launched, and so wait for no rank again.
	connected map[libnccl.Route]bool

	// launching is set while another thread may yet put an operation on its stream.
	launching atomic.Bool
	failure   atomic.Pointer[error]

	// worker revokes and frees comm.
	worker worker
}

const (
	tokenSize = 1
	// launchPatience is how long Enqueue waits for a launch on another thread, which needs some
	// tens of microseconds unless it has to connect. A caller's sleep could take a millisecond.
	launchPatience = 500 * time.Microsecond
	// mostRoutes bounds what an engine remembers of a program whose sizes keep changing.
	mostRoutes = 1 << 13
)

func (e *engine) String() string { return fmt.Sprintf("nccl %v, %d ranks", e.library.Version, e.size) }

func (e *engine) Enqueue(op *gpu.Op) error {
	if err := e.err(); err != nil { // a revocation may hold mu for long
		return err
	}
	e.mu.Lock()
	if err := cmp.Or(e.err(), e.plan(op)); err != nil {
		e.mu.Unlock()
		return err
	}
	e.launching.Store(true)
	e.captured = e.captured || op.Captured
	// Under capture NCCL may pick another algorithm than it would otherwise.
	if op.Captured || e.mayConnect() {
		e.launchInBackground(op.Stream)
	} else {
		defer e.mu.Unlock()
		e.note(e.comm.Launch(&e.group, op.Stream, launchPatience))
	}
	return e.err()
}

// CheckCapture implements [gpu.Capturer]: NCCL can capture all that it can run.
func (e *engine) CheckCapture(*backends.Op) error { return captureRefusal() }

// mayConnect reports whether launching the group may wait for another rank. The next time, it will not.
func (e *engine) mayConnect() (may bool) {
	if len(e.connected) >= mostRoutes {
		clear(e.connected)
	}
	for route := range e.group.Routes {
		if !e.connected[route] {
			e.connected[route], may = true, true
		}
	}
	return may
}

// launchInBackground takes over mu from its caller.
func (e *engine) launchInBackground(stream cuda.Stream) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer e.mu.Unlock()
		e.note(e.do(func() error { return e.comm.Launch(&e.group, stream, launchPatience) }))
	}()
	select {
	case <-done:
	case <-time.After(launchPatience):
	}
}

func (e *engine) Poll() (settled bool, err error) {
	// Whoever has the lock is about to note the state.
	if e.mu.TryLock() {
		if e.err() == nil {
			e.note(e.comm.State())
		}
		e.mu.Unlock()
	}
	return !e.launching.Load(), e.err()
}

// Launching implements [gpu.BackgroundLauncher].
func (e *engine) Launching() bool { return e.launching.Load() }

// note records the communicator's state. The caller holds mu.
func (e *engine) note(state error) {
	if errors.Is(state, libnccl.ErrInProgress) {
		return
	}
	if state != nil {
		e.damaged = true
		e.fail(e.explain(state))
	}
	e.launching.Store(false)
}

// explain keeps package gpu from blaming this rank for what NCCL has only seen from it.
func (e *engine) explain(err error) error {
	if failure, ok := errors.AsType[*libnccl.Error](err); ok && !errors.Is(err, backends.ErrSystem) {
		return backends.Faultf(failure.Unwrap(), nil, "rank %d was told by %v", e.rank, err)
	}
	return err
}

// fail is called before comm is freed, so whoever holds mu and finds no failure may use it.
func (e *engine) fail(cause error) { e.failure.CompareAndSwap(nil, &cause) }

func (e *engine) err() error {
	if failure := e.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// do runs f with the device's context current.
func (e *engine) do(f func() error) error {
	return bug.Guard(func() error { return e.device.Do(f) })
}

// call calls f with the communicator, unless that has gone.
func (e *engine) call(f func(*libnccl.Comm) error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.freed {
		return e.err()
	}
	err := e.do(func() error { return f(e.comm) })
	e.damaged = e.damaged || err != nil && !errors.Is(err, libnccl.ErrInProgress)
	return err
}

// complete calls f, and waits until NCCL has finished what that began. If ctx ends first, the engine must fail.
func (e *engine) complete(ctx context.Context, f func(*libnccl.Comm) error) error {
	done := make(chan error, 1)
	go func() {
		// Only the state tells: a split or a shrink that does not block returns success while it still runs.
		if err := e.call(f); err != nil && !errors.Is(err, libnccl.ErrInProgress) {
			done <- err
			return
		}
		done <- poll.Until(ctx, func() (bool, error) {
			if err := e.call((*libnccl.Comm).State); !errors.Is(err, libnccl.ErrInProgress) {
				return true, err
			}
			return false, nil
		})
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
