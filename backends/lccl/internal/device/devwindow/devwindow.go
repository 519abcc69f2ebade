package devwindow

import (
	"context"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/housekeeping"
	"lccl/backends/internal/ptx"
	"lccl/internal/nvml"
)

// grace is how long a wait on the device outlasts its operation's timeout.
var grace = 5 * time.Second

// Windows is the part of a [gpu.Engine] that makes windows, and runs the operations on them.
type Windows struct {
	setup gpu.Setup
	// overPCIe is set, before the first window is made, for each rank that this one cannot add to atomically.
	overPCIe []bool

	// mu guards the rest.
	mu sync.Mutex
	// symmetric has the windows that were allocated and are not yet released, of the `made` so far.
	symmetric []*window
	made      uint64
	// These are set once.
	stop    *ptx.Stopper // holds a stopCode
	aborted error
}

// A stopCode says why the kernels have stopped: a reason, and above that one more than the rank that it names.
type stopCode uint32

const (
	byAbort stopCode = iota + 1
	byTimeout
	byRefusal
	reasons
)

func (reason stopCode) naming(rank int) uint32 {
	return uint32(reason) + uint32(rank+1)*uint32(reasons)
}

// New returns the windows of s's ranks. They cost nothing until the first is made.
func New(s *gpu.Setup) *Windows {
	return &Windows{setup: gpu.Setup{Rank: s.Rank, Peers: s.Peers, Device: s.Device, Kernels: s.Kernels}}
}

// prepare gets what all the windows share. It is not called twice at once, and holds up no Abort.
func (ws *Windows) prepare() error {
	if ws.stopper() != nil {
		return nil
	}
	ws.overPCIe = make([]bool, len(ws.setup.Peers))
	for rank, peer := range ws.setup.Peers {
		if own := ws.setup.Device.UUID; peer.UUID != own {
			link, err := nvml.Between(own, peer.UUID)
			ws.overPCIe[rank] = err == nil && !link.NVLink
		}
	}
	return ws.setup.Device.Do(func() error {
		stop, err := ptx.NewStopper()
		if err == nil {
			ws.mu.Lock()
			defer ws.mu.Unlock()
			ws.stop = stop
		}
		return err
	})
}

// stopper returns nil until a window has been made.
func (ws *Windows) stopper() *ptx.Stopper {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return ws.stop
}

// Poll is that of [gpu.Engine].
func (ws *Windows) Poll() (settled bool, err error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.aborted != nil || ws.stop == nil {
		return true, ws.aborted
	}
	code := stopCode(ws.stop.Code())
	switch reason, peer := code%reasons, int(code/reasons)-1; {
	case reason == byRefusal:
		err = backends.Faultf(backends.ErrMismatch, []int{peer}, "rank %d has freed the window that rank %d used", peer, ws.setup.Rank)
	case reason == byTimeout && peer == backends.AnySource:
		err = backends.Faultf(backends.ErrTimeout, nil, "rank %d waited for a signal from any rank", ws.setup.Rank)
	case reason == byTimeout:
		err = backends.Faultf(backends.ErrTimeout, []int{peer}, "rank %d waited for a signal from rank %d", ws.setup.Rank, peer)
	}
	return true, err
}

// Abort is that of [gpu.Engine].
func (ws *Windows) Abort(cause error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.aborted = cause; ws.stop != nil {
		ws.stop.Abort(uint32(byAbort))
	}
}

// Close is that of [gpu.Engine]. Each window's memory lasts until that is released.
func (ws *Windows) Close(ctx context.Context) {
	if ws.stopper() != nil {
		housekeeping.Dispose(ctx, ws.setup.Device, func() { _ = ws.stop.Free() }) // it fails only once the context has
	}
}
