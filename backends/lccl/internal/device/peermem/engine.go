package peermem

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/housekeeping"
	"lccl/backends/internal/ptx"
	"lccl/backends/lccl/internal/device/ipcmem"
	"lccl/internal/cuda"
)

// An Engine is a [gpu.Engine] for the kinds that it [Serves]. Each operation is one kernel.
type Engine struct {
	device  *cuda.Device
	kernels *ptx.Kernels
	layout  layout
	locate  Locator
	grace   time.Duration
	staging *ipcmem.Region
	// stop is how the host stops the kernels, and they report a failure.
	stop  *ptx.Stopper
	order order

	argument *ptx.Collective // Enqueue's; apart, since cgo refuses a part of an object that holds pointers
	latest   atomic.Uint64   // the number of the last collective
	cause    atomic.Pointer[error]
}

func (e *Engine) String() string {
	return fmt.Sprintf("lccl through %d KiB of peer memory, in %d blocks", e.layout.stagingSize()>>10, e.layout.channels)
}

// Enqueue implements [gpu.Engine].
func (e *Engine) Enqueue(op *gpu.Op) error {
	c := e.argument
	op.Stop = e.stop.Stop()
	timeout := gpu.WithGrace(op.Timeout, e.grace)
	*c = ptx.Collective{Stop: e.stop.Stop(), Release: e.stop.Release(), Timeout: timeout, Captured: op.Captured}
	for r := range e.layout.ranks {
		c.Staging[r] = e.staging.At(r)
	}
	if op.Kind == backends.AllReduce {
		e.layout.offerPlace(c, op, e.locate)
	}
	e.latest.Store(op.Seq)
	if err := e.order.before(op.Stream, op.Captured); err != nil {
		return err
	}
	if err := e.kernels.Collective(op.Stream, e.layout.plan(c, op), c); err != nil {
		return err
	}
	return e.order.after(op.Stream, op.Captured)
}

// Poll implements [gpu.Engine].
func (e *Engine) Poll() (settled bool, err error) {
	stop := e.stop.Code()
	if stop == 0 {
		return true, nil
	}
	if cause := e.cause.Load(); cause != nil {
		return true, *cause
	}
	return true, e.errorOf(ptx.ReadStop(stop, e.latest.Load()))
}

func (e *Engine) errorOf(report ptx.Report) error {
	rank, peer, which := e.layout.rank, report.Peer, fmt.Sprintf("collective #%d", report.Seq)
	if report.Captured {
		which += fmt.Sprintf(", which rank %d replayed from a CUDA graph", rank)
	}
	if report.Outcome == ptx.TimedOut {
		return backends.Faultf(backends.ErrTimeout, []int{peer},
			"the GPU of rank %d gave up waiting for that of rank %d, in %s", rank, peer, which)
	}
	pair := []int{rank, peer}
	slices.Sort(pair)
	err := backends.Faultf(backends.ErrMismatch, pair, "the GPUs of rank %d and rank %d disagree about %s", pair[0], pair[1], which)
	if report.Captured { // a replay has no place among the numbers, so none tells which collectives it has spared
		return err
	}
	return &gpu.Mismatch{Seq: report.Seq, Err: err}
}

// Abort implements [gpu.Engine].
func (e *Engine) Abort(cause error) {
	e.cause.Store(&cause) // first, for whoever sees the flag
	e.stop.Abort(uint32(ptx.Aborted))
}

// Close implements [gpu.Engine].
func (e *Engine) Close(ctx context.Context) {
	if e.stop == nil {
		return
	}
	housekeeping.Dispose(ctx, e.device, func() {
		// The replays that were on a stream have run by now. A later one must not touch the staging memory.
		e.stop.Abort(uint32(ptx.Aborted))
		if e.staging != nil {
			e.staging.Release(ctx)
		}
		if e.order.graphs == nil {
			_ = e.free() // it fails only once the context has
			return
		}
		go func() {
			e.order.awaitGraphs()
			_ = e.device.Do(e.free)
		}()
	})
}

// free gives back what even a stopped kernel's graph uses.
func (e *Engine) free() error { return errors.Join(e.order.last.Destroy(), e.stop.Free()) }
