package lccl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
)

// windowShape marks the collectives that make a window, so that they match no others.
const windowShape = 0x77696e646f77

// windows makes a communicator's windows, and is their [rma.Network].
type windows struct {
	*rma.Exchange
	comm   *communicator
	made   atomic.Uint32
	server *auth.Server // nil until a window is registered
}

func newWindows(c *communicator) *windows {
	w := &windows{comm: c}
	w.Exchange = rma.New(w, c.rank, c.Size(), rma.Sizes{Frame: c.tuning.Access, Uncached: c.tuning.Uncached})
	return w
}

func (w *windows) close() {
	if w.server != nil {
		w.server.Close()
	}
	w.Close()
}

// NewWindow implements [backends.Windower].
func (c *communicator) NewWindow(ctx context.Context, spec backends.WindowSpec) (backends.Window, error) {
	if err := c.health.Err(); err != nil {
		return nil, err
	}
	open := c.allocate
	if spec.Memory.DType() != 0 {
		open = c.register
	}
	window, err := open(ctx, c.windows.made.Add(1), spec)
	if err != nil {
		return nil, c.health.Fail(c.health.Blaming("make its window", err))
	}
	if err := c.meet(ctx); err != nil { // no rank may use the window before all have it
		window.Release()
		return nil, err
	}
	return window, nil
}

func (c *communicator) meet(ctx context.Context) error {
	return connecting.Run(ctx, c, &backends.Op{Kind: backends.Barrier, Shape: windowShape})
}

// agreeOn returns when every rank has come with the same spec.
func (c *communicator) agreeOn(ctx context.Context, spec backends.WindowSpec) error {
	const fields = 4
	mine := []int64{int64(min(spec.Memory.DType(), 1)), int64(spec.Count), int64(spec.DType), int64(spec.Signals)}
	all := make([]int64, fields*c.Size())
	err := connecting.Run(ctx, c, &backends.Op{
		Kind: backends.AllGather, DType: backends.Int64, Shape: windowShape, In: backends.Slice(mine), Out: backends.Slice(all),
	})
	specs := slices.Collect(slices.Chunk(all, fields))
	odd := slices.IndexFunc(specs, func(other []int64) bool { return !slices.Equal(other, specs[0]) })
	if err != nil || odd < 0 {
		return err
	}
	describe := func(rank int) string {
		s := specs[rank]
		return fmt.Sprintf("rank %d %s a window of %d %v with %d signals",
			rank, [...]string{"allocates", "registers"}[s[0]&1], s[1], backends.DType(s[2]), s[3])
	}
	return backends.Faultf(backends.ErrMismatch, []int{0, odd}, "%s, but %s", describe(odd), describe(0))
}

func (c *communicator) windowSecret(id uint32) auth.Secret {
	return auth.Secret(c.secret().Derive("window", binary.LittleEndian.AppendUint32(nil, id)))
}

func (c *communicator) register(ctx context.Context, id uint32, spec backends.WindowSpec) (_ backends.Window, err error) {
	w := c.windows
	if err := c.agreeOn(ctx, spec); err != nil {
		return nil, err
	}
	if w.server == nil && len(c.neighbors()) > 1 {
		if w.server, err = w.ListenLocally(c.windowSecret(0)); err != nil {
			return nil, err
		}
	}
	return w.Register(id, spec), nil
}

func (c *communicator) allocate(ctx context.Context, id uint32, spec backends.WindowSpec) (backends.Window, error) {
	heap, err := c.shareHeap(ctx, c.windowSecret(id), spec)
	if err == nil {
		err = heap.Reserve(ctx, c.placement.Local[c.rank])
	}
	var window *rma.Window
	if err == nil {
		window, err = c.windows.Adopt(id, spec, heap, c.neighbors())
	}
	if err == nil {
		return window, nil
	}
	if heap != nil {
		heap.Close()
	}
	return nil, err
}

// shareHeap returns when all ranks have mapped their host's heap. It may return a heap with an error.
func (c *communicator) shareHeap(ctx context.Context, secret auth.Secret, spec backends.WindowSpec) (heap *shm.Heap, err error) {
	neighbors, me, size := c.neighbors(), c.placement.Local[c.rank], rma.ShareSize(spec)
	var provider *shm.Provider
	if me == 0 && len(neighbors) > 1 {
		if provider, err = shm.NewProvider(secret, c.rank); err != nil {
			return nil, err
		}
		defer provider.Close()
	}
	if err := c.agreeOn(ctx, spec); err != nil {
		return nil, err
	}
	if me == 0 {
		heap, err = shm.NewHeap(len(neighbors), size)
	} else {
		heap, err = shm.JoinHeap(ctx, secret, neighbors[0], me, len(neighbors), size)
	}
	switch _, isFault := errors.AsType[*backends.Fault](err); {
	case isFault: // the others hear of it before the provider closes
		return nil, c.health.Fail(c.health.Blaming("make its window", err))
	case err != nil && ctx.Err() != nil:
		return nil, connecting.GivenUp(ctx, neighbors[:1], fmt.Sprint("rank ", neighbors[0]))
	case err != nil:
		return nil, c.leaderLost(err)
	case provider != nil:
		provider.Offer(heap)
	}
	return heap, c.meet(ctx)
}

// leaderLost explains a provider that has closed too soon.
func (c *communicator) leaderLost(cause error) error {
	if err := c.Err(); err != nil {
		return err
	}
	leader := c.neighbors()[0]
	return backends.Faultf(backends.ErrPeerLost, []int{leader}, "rank %d did not hand over the window: %v", leader, cause)
}

// Dial implements [rma.Network].
func (w *windows) Dial(ctx context.Context, peer int) (rma.Conn, error) {
	if w.comm.network.IsLocal(peer) {
		return w.DialLocally(ctx, w.comm.windowSecret(0), peer)
	}
	return w.comm.network.Access(peer), nil
}

// Attend implements [rma.Network].
func (w *windows) Attend(peer int) {
	if !w.comm.network.IsLocal(peer) {
		w.comm.network.Node.WindowsLink(peer).Attend()
	}
}

// Left implements [rma.Network].
func (w *windows) Left(peer int) (left, known bool) {
	if w.comm.network.IsLocal(peer) {
		return w.comm.network.Left(peer), true
	}
	return w.comm.network.Watcher.HasLeft(peer), false
}

// Probe implements [rma.Network].
func (w *windows) Probe() error { return w.comm.Probe() }

// Fail implements [rma.Network].
func (w *windows) Fail(cause error) error { return w.comm.network.Fail(cause) }

// Behind implements [rma.Network].
func (w *windows) Behind(peer int) ([]int, string) { return w.comm.network.Behind(peer) }

// Manner implements [rma.Network].
func (w *windows) Manner() spin.Manner { return w.comm.bus.Manner() }
