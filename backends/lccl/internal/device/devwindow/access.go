package devwindow

import (
	"cmp"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// An access is an operation on a window. Its kernels do nothing once any has given up, but hold
// their stream until the abort.
type access struct {
	*gpu.Op
	window  *window
	kernels *ptx.Kernels
	stop    *ptx.Stopper
}

func (a access) enqueue() error {
	switch a.Kind {
	case backends.Fence, backends.Quiet:
		return nil // the stream's order does both
	case backends.WaitSignal:
		return a.await(a.window.signal(a.window.owner.setup.Rank, a.Access.Signal), a.Access.Value, gpu.WithGrace(a.Timeout, grace), byTimeout)
	default:
	}
	if ws := a.window.owner; a.Access.Update == backends.Add && ws.overPCIe[a.Peer] {
		return backends.Faultf(backends.ErrUnsupported, []int{ws.setup.Rank},
			"rank %d cannot add to a signal of rank %d: without NVLink between their GPUs that is not atomic. "+
				"Give each sender a signal of its own, and set it", ws.setup.Rank, a.Peer)
	}
	// A wait with no time to spare stops the kernels if the peer has closed its window.
	if err := a.await(a.window.region.At(a.Peer), 1, time.Nanosecond, byRefusal); err != nil {
		return err
	}
	remote := a.window.data[a.Peer].Add(a.Access.Offset)
	if a.Kind == backends.Get {
		return a.copy(a.Out.Pointer, remote, a.Out.Size)
	}
	if err := a.copy(remote, a.In.Pointer, a.In.Size); err != nil || a.Access.Update == 0 {
		return err
	}
	return a.kernels.Signal(a.Stream, ptx.Signal{
		At: a.window.signal(a.Peer, a.Access.Signal), Value: a.Access.Value, Update: a.Access.Update, Stop: a.stop.Stop(),
	})
}

func (a access) await(at cuda.Pointer, value uint64, timeout time.Duration, reason stopCode) error {
	return a.kernels.Wait(a.Stream, ptx.Wait{
		At: at, Value: value, Timeout: timeout, Stop: a.stop.Stop(), Code: reason.naming(a.Peer), Release: a.stop.Release(),
	})
}

// copy allows for a local buffer that is itself a part of the window.
func (a access) copy(to, from cuda.Pointer, size int) error {
	if to == from || to.Add(size) <= from || from.Add(size) <= to {
		return a.kernels.Copy(a.Stream, ptx.Copy{To: to, From: from, Size: size, Stop: a.stop.Stop(), Release: a.stop.Release()})
	}
	scratch, err := a.Borrow(size)
	if err != nil {
		return err
	}
	return cmp.Or(a.copy(scratch, from, size), a.copy(to, scratch, size))
}

// Enqueue is that of [gpu.Engine], for an operation that has an Access.
func (ws *Windows) Enqueue(op *gpu.Op) error {
	w, ours := op.Access.Window.(*window)
	if !ours || w.owner != ws {
		return backends.Faultf(backends.ErrInvalid, nil, "the window belongs to another group or backend")
	}
	if _, err := ws.Poll(); err != nil {
		return err
	}
	a := access{Op: op, window: w, kernels: ws.setup.Kernels, stop: ws.stopper()}
	op.Stop = a.stop.Stop()
	return a.enqueue()
}
