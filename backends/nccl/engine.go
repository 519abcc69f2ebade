package nccl

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/cuda"
	"lccl/internal/poll"
)

// An engine is a non-blocking NCCL communicator: only that kind can be aborted safely
// while it waits for a rank, as any operation may that needs a new connection.
type engine struct {
	library    *libnccl.Library
	device     *cuda.Device
	rank, size int
	// splittable is the same on all ranks.
	splittable bool
	// token is what a barrier reduces. Its value means nothing.
	token cuda.Pointer

	// mu is held for each call on comm. Even asking for its state joins and frees a thread of NCCL's.
	mu sync.Mutex
	// comm is nil from when freeing it begins.
	comm *libnccl.Comm
	// child is set while comm is being split or shrunk, and stays set if that fails.
	child *libnccl.Comm
	group libnccl.Group

	// launching is set while a thread of NCCL's may yet put an operation on its stream.
	launching atomic.Bool
	failure   atomic.Pointer[error]

	// worker runs the calls that may block, for which no one waits without limit.
	worker worker
}

const tokenSize = 1

// launchPatience is how long Enqueue waits for NCCL's thread, which needs some tens of
// microseconds unless it has to connect. A caller's sleep could take a millisecond.
const launchPatience = 500 * time.Microsecond

func (e *engine) String() string { return fmt.Sprintf("nccl %v, %d ranks", e.library.Version, e.size) }

func (e *engine) Enqueue(op *gpu.Op) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.err(); err != nil {
		return err
	}
	if err := e.plan(op); err != nil {
		return err
	}
	e.launching.Store(true)
	e.note(e.comm.Launch(&e.group, op.Stream, launchPatience))
	return e.err()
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

// fail is called before comm is taken away, so whoever holds mu and finds no failure may use it.
func (e *engine) fail(cause error) { e.failure.CompareAndSwap(nil, &cause) }

func (e *engine) err() error {
	if failure := e.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// call calls f with the communicator, unless that has gone.
func (e *engine) call(f func(*libnccl.Comm) error) error {
	return e.device.Do(func() error {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.comm == nil {
			return e.err()
		}
		return f(e.comm)
	})
}

// complete calls f, and waits until NCCL has finished what that began.
func (e *engine) complete(ctx context.Context, f func(*libnccl.Comm) error) error {
	return poll.Until(ctx, func() (bool, error) {
		err := e.call(f)
		if f = (*libnccl.Comm).State; errors.Is(err, libnccl.ErrInProgress) {
			return false, nil
		}
		return true, err
	})
}

func (e *engine) Abort(cause error) {
	e.fail(cause)
	e.worker.start(func() {
		if !e.library.CanShrink || e.call(e.revoke) != nil {
			e.free((*libnccl.Comm).Abort)
		}
	})
}

// revoke ends the kernels, but keeps the communicator for a shrink. It has to be at rest:
// otherwise NCCL frees the job that it interrupts, and goes on using it.
func (e *engine) revoke(comm *libnccl.Comm) error {
	if err := comm.State(); err != nil {
		return err
	}
	e.launching.Store(false)
	if err := comm.Revoke(); !errors.Is(err, libnccl.ErrInProgress) {
		return err
	}
	return nil
}

func (e *engine) Close(ctx context.Context) {
	healthy := e.err() == nil
	e.fail(backends.ErrClosed)
	// The rest of the time is for freeing: a process that exits meanwhile pulls CUDA from under NCCL.
	orderly, cancel := halfOf(ctx)
	defer cancel()
	e.worker.start(func() {
		if !healthy {
			_ = e.complete(orderly, (*libnccl.Comm).State) // a revocation that ended later would undo the abort
		} else if e.complete(orderly, (*libnccl.Comm).Finalize) == nil {
			e.free((*libnccl.Comm).Destroy)
		}
		e.free((*libnccl.Comm).Abort)
	})
	e.worker.wait(ctx)
}

func halfOf(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/2)
	}
	return context.WithCancel(ctx)
}

// free ends the communicator of an engine that has failed, unless that has been done.
func (e *engine) free(end func(*libnccl.Comm)) {
	e.mu.Lock()
	comm, child := e.comm, e.child
	e.comm, e.child = nil, nil
	e.mu.Unlock()
	if comm == nil {
		return
	}
	_ = e.device.Do(func() error { // a context that has failed frees nothing more
		end(comm)
		e.launching.Store(false)
		if child != nil {
			child.Abort() // second, since the parent has pointed into it until now
		}
		return cuda.Free(e.token)
	})
}
