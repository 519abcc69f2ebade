package nvshmem

import (
	"cmp"
	"context"
	"sync"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/nvshmem/internal/heap"
	"lccl/internal/cuda"
	"lccl/internal/setting"
)

// A window is a region that has the elements, and then the signals.
type window struct {
	*region
	engine    *engine
	dtype     backends.DType
	count     int
	signals   int // their offset
	releasing sync.Once
	// release lets the world end.
	release func()
}

const (
	signalSize = 8
	// maxWindow is beyond any GPU, and keeps sizes from overflowing.
	maxWindow = 1 << 46
)

// NewWindow implements [gpu.Windower].
func (e *engine) NewWindow(ctx context.Context, host gpu.Host, spec backends.WindowSpec) (_ backends.Window, err error) {
	if spec.Count > maxWindow/spec.DType.Size() || spec.Signals > maxWindow/signalSize {
		return nil, unsupportedf(nil, "NVSHMEM has no room for %d %v and %d signals", spec.Count, spec.DType, spec.Signals)
	}
	w := &window{engine: e, dtype: spec.DType, count: spec.Count, signals: heap.Round(spec.Count * spec.DType.Size())}
	size, firstSegment := w.signals+spec.Signals*signalSize, anySegment
	if e.isWhole() {
		firstSegment = beyondReserve
	}
	if w.region, err = e.allocate(ctx, host, size, size, firstSegment); err != nil {
		return nil, err
	}
	w.release = keep()
	return w, nil
}

// Owns implements [gpu.HeapWindower].
func (e *engine) Owns(w backends.Window) bool {
	own, ok := w.(*window)
	return ok && own.engine == e
}

func (w *window) Memory(rank int) (backends.Buffer, bool) {
	if w.mapped[rank] == 0 {
		return backends.Buffer{}, false
	}
	b, err := backends.DeviceMemory(uintptr(w.mapped[rank]), w.count, w.dtype)
	return b, err == nil
}

// Close has nothing to stop: peers reach the heap without this rank's help.
func (w *window) Close() {}

func (w *window) Release() {
	w.releasing.Do(func() {
		if w.engine.err() == nil {
			w.engine.retire(w.region)
		}
		w.release()
	})
}

// access returns the plan for an operation on a window.
func (e *engine) access(op *gpu.Op) (p plan, err error) {
	if op.Kind == backends.Fence || op.Kind == backends.Quiet {
		return once((*launcher).quiet), nil // NVSHMEM has no fence on a stream
	}
	a, peer := *op.Access, op.Peer
	w := a.Window.(*window)
	signal := w.signals + a.Signal*signalSize
	switch op.Kind {
	case backends.WaitSignal:
		return once(func(s *launcher) { s.await(w.mapped[e.rank].Add(signal), a.Value, peer) }), nil
	case backends.Put:
		p, err = w.transfer(op, op.In, true)
	case backends.Get:
		return w.transfer(op, op.Out, false)
	default:
	}
	if a.Update == 0 {
		return p, err
	}
	return p.then(once(func(s *launcher) {
		if p.steps > 0 && w.mapped[peer] == 0 {
			s.quiet()
		}
		s.signal(w.symmetric[peer].Add(signal), a.Value, a.Update, peer)
	})), err
}

// transfer returns the plan for a put of local, or a get into it.
func (w *window) transfer(op *gpu.Op, local gpu.Span, isPut bool) (plan, error) {
	offset, peer, stream := op.Access.Offset, op.Peer, op.Stream
	e, remote, mapped := w.engine, w.symmetric[peer].Add(offset), w.mapped[peer]
	// move transfers part, by way of other memory of its size, or itself.
	move := func(s *launcher, part gpu.Span, via cuda.Pointer) {
		there, staged := remote+(part.Pointer-local.Pointer), gpu.Span{Pointer: via, Size: part.Size}
		if isPut {
			s.launch(func() error { return stream.Copy(via, part.Pointer, part.Size) })
			s.put(there, staged, peer)
		} else {
			s.get(staged, there, peer)
			s.launch(func() error { return stream.Copy(part.Pointer, via, part.Size) })
		}
	}
	switch view := mapped.Add(offset); {
	case local.Size == 0:
		return plan{}, nil
	case mapped != 0 && local.Pointer < view.Add(local.Size) && view < local.Pointer.Add(local.Size): // they overlap
		scratch, err := op.Borrow(local.Size)
		return once(func(s *launcher) { move(s, local, scratch) }), err
	case mapped != 0 || e.heap.Holds(local.Pointer, local.Size):
		return once(func(s *launcher) { move(s, local, local.Pointer) }), nil
	}
	b, err := e.bounceFor(stream)
	if err != nil {
		return plan{}, err
	}
	return plan{gpu.Pieces(b.block.Size, local), func(s *launcher, i int) {
		move(s, local.Piece(b.block.Size, i), b.address)
	}}.then(once(func(s *launcher) {
		s.launch(func() error { return b.idle.Record(stream) })
	})), nil
}

// A bounce is a block of the heap through which a stream's ordinary memory reaches the network.
// Busy streams do not share one, since one of them may be waiting for a signal that depends on another.
type bounce struct {
	block   heap.Block
	address cuda.Pointer
	stream  cuda.Stream // the last to use it
	idle    cuda.Event
}

// bouncesPerReserve fill the reserve.
const bouncesPerReserve = 256

func (e *engine) bounceFor(stream cuda.Stream) (*bounce, error) {
	for _, b := range e.bounces {
		if idle, err := b.idle.Reached(); idle || b.stream == stream || err != nil {
			b.stream = stream
			return b, cmp.Or(err, stream.Wait(b.idle)) // a new stream may have the handle of one that was destroyed
		}
	}
	block, ok := e.heap.Take(e.reserve/bouncesPerReserve, anySegment)
	if !ok {
		return nil, backends.Faultf(backends.ErrSystem, []int{e.rank},
			"rank %d has no room in NVSHMEM's heap to stage a transfer: raise %s", e.rank, setting.NVSHMEMReserve)
	}
	idle, err := cuda.NewEvent()
	if err != nil {
		e.heap.Free(block)
		return nil, err
	}
	address, _ := e.heap.Address(block.Place, block.Size)
	e.bounces = append(e.bounces, &bounce{block, address, stream, idle})
	return e.bounces[len(e.bounces)-1], nil
}
