package nccl

import (
	"context"
	"errors"
	"time"

	"lccl/backends"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/cuda"
)

func (e *engine) Abort(cause error) {
	e.fail(cause)
	e.worker.start(func() {
		if !e.library.CanShrink || !e.revoke() {
			e.abort()
		}
	})
}

// callTime is how long a call may take before an abort holds it to be waiting for a rank.
const callTime = 100 * time.Millisecond

// tryLock takes mu, unless a call keeps it for callTime.
func (e *engine) tryLock() bool {
	for began := time.Now(); !e.mu.TryLock(); time.Sleep(time.Millisecond) {
		if time.Since(began) > callTime {
			return false
		}
	}
	return true
}

// revoke ends the kernels, but keeps the communicator for a shrink. It reports false unless that
// is whole and at rest: otherwise NCCL frees the job that it interrupts, and goes on using it.
func (e *engine) revoke() bool {
	if !e.tryLock() {
		return false
	}
	defer e.mu.Unlock()
	// A revocation ends by clearing the abort flag, after which a graph's next replay would spin.
	if e.damaged || e.captured || e.do(e.comm.State) != nil {
		return false
	}
	e.launching.Store(false)
	err := e.do(e.comm.Revoke)
	return err == nil || errors.Is(err, libnccl.ErrInProgress)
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
			e.free(e.destroy)
		}
		e.discard()
	})
	e.worker.wait(ctx)
}

func halfOf(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/2)
	}
	return context.WithCancel(ctx)
}

// discard frees all that the engine still has. Like the rest of this file's freeing, it runs on the worker.
func (e *engine) discard() {
	e.fail(backends.ErrClosed)
	e.abort()
}

// abort frees the communicator, and first ends any call that is blocked on it.
func (e *engine) abort() {
	e.free(func() {
		for !e.tryLock() {
			interrupted := e.comm.Interrupt(func() {
				e.mu.Lock()
				e.retire()
			})
			if interrupted {
				return
			}
		}
		e.retire()
		e.comm.Abort()
	})
}

func (e *engine) destroy() {
	e.mu.Lock()
	e.retire()
	e.comm.Destroy()
}

// retire keeps all later calls from the communicator, and releases mu.
func (e *engine) retire() {
	e.freed = true
	e.mu.Unlock()
}

// free ends the communicator of an engine that has failed, unless that has been done. End calls retire.
func (e *engine) free(end func()) {
	if e.comm == nil || e.freed { // only the worker writes it
		return
	}
	_ = e.device.Do(func() error { // a context that has failed frees nothing more
		end()
		e.launching.Store(false)
		if e.child != nil {
			e.child.Abort() // second, since the parent has pointed into it until now
		}
		return cuda.Free(e.token)
	})
}
