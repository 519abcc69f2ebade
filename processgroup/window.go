package processgroup

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"unsafe"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/recorder"
)

// maxSignals bounds what a mistaken number can make us allocate.
const maxSignals = 1 << 20

// WindowOptions describe a window. All ranks give the same, but for the address of Memory and the Device.
type WindowOptions struct {
	// DType and Count are those of the symmetric memory to allocate, which is filled with zeros.
	DType backends.DType
	Count int
	// Memory, if set, is registered instead, and gives the dtype and count. It must be
	// contiguous, and stay valid until the window is freed. Peers reach it more slowly.
	Memory Buffer
	// Signals is how many each rank has. They are uint64s that start at 0.
	Signals int
	// OnDevice puts the window on the GPU whose ordinal is Device. Its requests then need [Request.OnStream].
	OnDevice bool
	Device   int
}

// A Window is memory of the same size on every rank, which the others can write and read
// without its owner calling anything. Its methods may be called from any goroutine, and
// its requests, like messages, run apart from the collectives.
//
// Puts and signals may reach a peer in any order, unless a [Window.Fence] comes between them.
// Accesses to the same elements must be ordered by a signal, a [Window.Quiet] or a [Window.Barrier].
type Window struct {
	group   *Group
	backend backends.Window
	number  int // among the group's, from 1
	options WindowOptions

	mu       sync.Mutex
	idle     sync.Cond // accesses has dropped to 0
	users    int       // operations that have not ended, and calls that need the backend's window
	accesses int       // those operations that are not waits
	freed    bool
	released bool
}

// NewWindow is a collective that makes a window, which must be released.
func (g *Group) NewWindow(ctx context.Context, options WindowOptions) (*Window, error) {
	w := &Window{group: g, options: options}
	w.idle.L = &w.mu
	err := cmp.Or(w.options.complete(), context.Cause(ctx))
	owner, comm := g.queue, g.comm
	if err == nil && options.OnDevice {
		var d *device
		if d, err = g.onDevice(options.Device); err == nil {
			owner, comm = d.queue, d.comm
		}
	}
	if err != nil {
		return nil, g.opError("create_window", err)
	}
	var refusal error
	err = g.exclusively(ctx, recorder.CreateWindow, func(ctx context.Context) error {
		g.windows++
		w.number = g.windows
		err := owner.Holding(func() error { return w.open(ctx, comm) })
		if errors.Is(err, backends.ErrUnsupported) && comm.Err() == nil {
			refusal, err = g.opError("create_window", err), nil
		}
		return err
	})
	if err = cmp.Or(err, refusal); err != nil {
		return nil, err
	}
	return w, nil
}

// complete checks o, and gives it the dtype and count of its memory.
func (o *WindowOptions) complete() error {
	if memory := o.Memory; memory.DType() != 0 {
		o.DType, o.Count = cmp.Or(o.DType, memory.DType()), cmp.Or(o.Count, memory.Len())
		switch {
		case o.DType != memory.DType() || o.Count != memory.Len():
			return invalidf("the memory has %d %v, not %d %v", memory.Len(), memory.DType(), o.Count, o.DType)
		case memory.OnDevice() != o.OnDevice:
			return invalidf("mixed devices: a window on a GPU has only device memory, and any other only host memory")
		case !memory.Contiguous():
			return invalidf("only contiguous memory can be registered")
		}
	}
	switch {
	case o.DType.Size() == 0:
		return invalidf("unknown %v", o.DType)
	case o.Count < 0 || o.Count > math.MaxInt/2/o.DType.Size():
		return invalidf("a count of %d %v overflows", o.Count, o.DType)
	case o.Signals < 0 || o.Signals > maxSignals:
		return invalidf("a window has 0 to %d signals, not %d", maxSignals, o.Signals)
	}
	return nil
}

func (w *Window) open(ctx context.Context, comm backends.Communicator) (err error) {
	windower, ok := comm.(backends.Windower)
	if !ok {
		return backends.Faultf(backends.ErrUnsupported, nil, "this backend has no windows")
	}
	o := &w.options
	w.backend, err = windower.NewWindow(ctx, backends.WindowSpec{DType: o.DType, Count: o.Count, Signals: o.Signals, Memory: o.Memory})
	return err
}

var errFreed = invalidf("the window has been freed")

// Memory returns rank's memory as this process sees it, if that is mapped here. A rank's own
// always is, and so is the symmetric memory of its host's ranks. It is valid until Release.
func (w *Window) Memory(rank int) (b Buffer, mapped bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err = w.group.checkPeer(rank); w.released {
		err = errFreed
	}
	if err != nil {
		return b, false, w.group.opError("view", err)
	}
	b, mapped = w.backend.Memory(rank)
	return b, mapped, nil
}

// View is [Window.Memory] as a slice, for a window on the host.
// It fails with [backends.ErrUnsupported] if that memory is not mapped here.
func View[T backends.Element](w *Window, rank int) ([]T, error) {
	b, mapped, err := w.Memory(rank)
	switch dtype := Slice([]T{}).DType(); {
	case err != nil:
		return nil, err
	case w.options.OnDevice:
		err = invalidf("the window is on a GPU")
	case dtype != w.options.DType:
		err = invalidf("the window holds %v, not %v", w.options.DType, dtype)
	case !mapped:
		err = backends.Faultf(backends.ErrUnsupported, nil, "the memory of rank %d is not mapped here", rank)
	default:
		return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b.Flat()))), b.Len()), nil
	}
	return nil, w.group.opError("view", err)
}

// Barrier is a collective, after which every rank sees all ranks' earlier puts and signals.
//
// For a window on a GPU it first waits until the device has run them. To have the same
// in the order of a stream, put a [Window.Quiet] and then the group's [Barrier] on it.
func (w *Window) Barrier(ctx context.Context) error {
	w.mu.Lock()
	freed := w.freed
	w.mu.Unlock()
	if freed {
		return w.group.opError("barrier", errFreed)
	}
	if w.options.OnDevice {
		w.awaitAccesses()
	}
	return w.synchronize(ctx, Barrier())
}

// synchronize runs barrier once this rank's puts have arrived.
func (w *Window) synchronize(ctx context.Context, barrier Request) error {
	quiet, fence := w.Quiet(), w.Fence()
	if quiet.evenIfFreed, fence.evenIfFreed = true, true; w.options.OnDevice {
		quiet = quiet.OnStream(w.options.Device, 0)
	}
	err := w.group.Do(ctx, quiet)
	if err == nil {
		err = w.group.Do(ctx, barrier)
	}
	if err == nil && !w.options.OnDevice {
		// Only for Go's race detector, which cannot see the order that other processes give to their puts.
		_ = w.group.Do(ctx, fence)
	}
	return err
}

// Free is a collective that completes all ranks' accesses. Any later one is an error, and on the
// host so is a wait that is still running. Even if it fails, the window serves no peer afterwards.
func (w *Window) Free(ctx context.Context) error {
	w.mu.Lock()
	err := context.Cause(ctx)
	if w.freed {
		err = errFreed
	}
	if err != nil {
		w.mu.Unlock()
		return w.group.opError("free_window", err)
	}
	w.freed = true
	w.users++
	w.mu.Unlock()
	defer w.leave(false)
	defer w.backend.Close()

	abort := func() { w.group.Abort(context.Cause(ctx).Error()) }
	stop := context.AfterFunc(ctx, abort)
	w.awaitAccesses()
	stop()
	barrier := Barrier()
	barrier.op.Shape = digest.Of(freeShape, w.number)
	if err = w.synchronize(ctx, barrier); err != nil && ctx.Err() != nil {
		abort() // or the others would wait for this rank
	}
	return err
}

// awaitAccesses ends, as each of them has a timeout.
func (w *Window) awaitAccesses() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.accesses > 0 {
		w.idle.Wait()
	}
}

// Release gives back the window's memory, as soon as none of its operations is running. It waits
// for no rank, and may come after the group is closed. A second Release does nothing.
//
// If the window was not freed, a peer that goes on to use it fails the group.
func (w *Window) Release() {
	w.mu.Lock()
	again := w.released
	if !again {
		w.freed, w.released = true, true
		w.users++
	}
	w.mu.Unlock()
	if !again {
		w.backend.Close()
		w.leave(false)
	}
}
