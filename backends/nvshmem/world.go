package nvshmem

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/internal/gpu"
	"lccl/backends/nvshmem/internal/heap"
	"lccl/backends/nvshmem/internal/library"
	"lccl/internal/cuda"
	"lccl/internal/entropy"
	"lccl/internal/setting"
)

// A world is the process's NVSHMEM, once lccl has its share of it.
type world struct {
	library.State
	lib    *library.Library
	device *cuda.Device
	// id tells it from the worlds of other processes.
	id uint64
	// borrowed means that other code started it.
	borrowed bool
	// spansHosts means that its PEs are on several hosts.
	spansHosts bool
	// reserve is the size of the heap's first segment.
	reserve int
	heap    heap.Heap
	// nativeTeams are NVSHMEM's teams that this PE is in, by rising seat. The process's lock guards the list.
	nativeTeams []*nativeTeam
	// host joins all PEs, so that they can agree to finalize. It is nil from then, or from when they
	// have failed to, until the next group of them all. The process's lock guards it.
	host gpu.Host
	// failed is set once an engine has, whose work may stay on the device or the network for good.
	failed atomic.Bool
}

var process struct {
	// The ranks of one group at a time hold this, to start, grow or end the world.
	sync.Mutex
	world *world
}

// exclusively runs f once all of host's ranks hold their processes' locks. None waits for
// its lock while others hold theirs: two groups could then hold each other up for good.
func exclusively(ctx context.Context, host gpu.Host, f func() error) error {
	for {
		locked := process.TryLock()
		all, err := gpu.Share(ctx, host, locked)
		if err == nil && !slices.Contains(all, false) {
			defer process.Unlock()
			return f()
		}
		if locked {
			process.Unlock()
		}
		if err != nil {
			return err
		}
		if ctx.Err() != nil {
			busy := slices.Index(all, false)
			return connecting.GivenUp(ctx, []int{busy}, fmt.Sprintf("rank %d, where another group is setting up NVSHMEM", busy))
		}
		time.Sleep(entropy.Below(20 * time.Millisecond))
	}
}

// A hello is what a rank knows of its process's NVSHMEM.
type hello struct {
	library.State
	// World is 0 until lccl has one.
	World   uint64
	Reserve int
	Native  bool
	// HasHost says whether the world has one.
	HasHost bool
}

// join returns the team of s's ranks, and starts or borrows the world if they have none.
func join(ctx context.Context, s *gpu.Setup) (t *team, err error) {
	for r, peer := range s.Peers {
		if first := slices.IndexFunc(s.Peers, func(other gpu.Peer) bool { return other.Process == peer.Process }); first != r {
			return nil, unsupportedf([]int{first, r}, "NVSHMEM needs a process for each rank, but rank %d and rank %d are in one", first, r)
		}
	}
	err = exclusively(ctx, s.Host, func() error {
		lib, mine, objection := introduce(s)
		if err := raise(ctx, s.Host, objection); err != nil {
			return err
		}
		hellos, err := gpu.Share(ctx, s.Host, mine)
		if err == nil {
			err = checkHellos(hellos)
		}
		if err == nil && mine.World == 0 {
			process.world, err = found(ctx, s, lib, mine)
		}
		if err != nil {
			return err
		}
		t = &team{world: process.world, rank: s.Rank, wantsNative: mine.Native}
		for r, c := range hellos {
			if !c.Status.Usable() {
				c.PE = r
			}
			t.pes = append(t.pes, c.PE)
		}
		if t.isWhole() && slices.ContainsFunc(hellos, func(c hello) bool { return !c.HasHost }) {
			return t.renewHost(ctx, s.Host)
		}
		return nil
	})
	return t, err
}

// raise returns, on all ranks, the objection of the first that has one.
func raise(ctx context.Context, host gpu.Host, mine error) error {
	rank, objection, err := gpu.FirstObjection(ctx, host, mine)
	if rank >= 0 {
		return unsupportedf([]int{rank}, "rank %d cannot use NVSHMEM: %s", rank, objection)
	}
	return err
}

// introduce returns this rank's hello, or its objection.
func introduce(s *gpu.Setup) (*library.Library, hello, error) {
	settings, err := setting.ReadGPU(s.Config.Getenv)
	if err != nil {
		return nil, hello{}, err
	}
	lib, err := library.Open()
	if err != nil {
		return nil, hello{}, err
	}
	state, err := lib.State()
	switch w := process.world; {
	case err != nil:
	case state.Status != library.Unstarted && !state.Status.Usable():
		err = fmt.Errorf("other code in its process has failed to start it, and left it with status %d", state.Status)
	case w == nil:
		return lib, hello{State: state, Reserve: settings.ReserveMiB << 20, Native: settings.Native}, nil
	case w.device != s.Device:
		err = fmt.Errorf("a process has one GPU for it, which here is GPU %d, not GPU %d", w.device.Ordinal, s.Device.Ordinal)
	default:
		return lib, hello{state, w.id, w.reserve, settings.Native, w.host != nil}, nil
	}
	return nil, hello{}, err
}

// checkHellos checks that the ranks are in one world, or can make one.
func checkHellos(hellos []hello) error {
	const advice = "NVSHMEM has one world in a process, so the group of all ranks must be the first to use the GPUs"
	first, taken := hellos[0], map[int]bool{}
	for r, c := range hellos {
		switch usable := c.Status.Usable(); {
		case c.World != first.World || usable != first.Status.Usable() || c.PEs != first.PEs || usable && taken[c.PE]:
			return unsupportedf([]int{0, r}, "rank 0 and rank %d are not in the same world: %s", r, advice)
		case usable && (c.PE < 0 || c.PE >= c.PEs):
			return backends.Faultf(backends.ErrMismatch, []int{r}, "rank %d says that it is PE %d of %d", r, c.PE, c.PEs)
		case c.Reserve != first.Reserve:
			return backends.Faultf(backends.ErrMismatch, []int{0, r}, "rank %d has %s=%d, but rank 0 has %d",
				r, setting.NVSHMEMReserve, c.Reserve>>20, first.Reserve>>20)
		case c.Native != first.Native:
			return backends.Faultf(backends.ErrMismatch, []int{0, r}, "only one of rank 0 and rank %d has %s=1", r, setting.NVSHMEMNative)
		}
		taken[c.PE] = true
	}
	if first.World == 0 && first.Status.Usable() && first.PEs != len(hellos) {
		return unsupportedf(nil, "other code has started a world of %d PEs, and this group has %d ranks: %s", first.PEs, len(hellos), advice)
	}
	return nil
}

// found makes the world of s's ranks, which are all of its PEs.
func found(ctx context.Context, s *gpu.Setup, lib *library.Library, mine hello) (_ *world, err error) {
	w := &world{lib: lib, device: s.Device, borrowed: mine.Status.Usable(), reserve: mine.Reserve}
	w.spansHosts = slices.ContainsFunc(s.Peers, func(p gpu.Peer) bool { return p.Host != s.Peers[0].Host })
	charter := struct {
		World uint64
		ID    library.ID
	}{World: entropy.Uint64() | 1}
	if !w.borrowed {
		library.Configure(sharesGPU(s.Peers))
	}
	if s.Rank == 0 && !w.borrowed {
		if charter.ID, err = lib.NewID(); err != nil {
			return nil, err
		}
	}
	charters, err := gpu.Share(ctx, s.Host, charter)
	if err != nil {
		return nil, err
	}
	if w.id = charters[0].World; w.borrowed {
		err = lib.Retain(ctx, s.Device)
	} else {
		err = lib.Start(ctx, s.Device, charters[0].ID, s.Rank, len(s.Peers))
	}
	if err == nil {
		w.State, err = lib.State()
	}
	if err == nil {
		err = w.grow(ctx, s.Host, w.reserve)
	}
	if err != nil {
		return nil, err
	}
	return w, nil
}

// sharesGPU reports whether any two ranks have the same GPU.
func sharesGPU(peers []gpu.Peer) bool {
	taken := map[string]bool{}
	for _, peer := range peers {
		taken[peer.UUID] = true
	}
	return len(taken) < len(peers)
}

// grow adds a segment to the heap. Host joins all PEs, and they hold their processes' locks.
func (w *world) grow(ctx context.Context, host gpu.Host, size int) error {
	// A PE that entered nvshmem_malloc without the others would never leave it.
	_, broken := w.lib.State()
	if err := raise(ctx, host, broken); err != nil {
		return err
	}
	base, err := w.lib.Alloc(ctx, w.device, size)
	if err != nil {
		return err
	}
	var segment heap.Block
	if base != 0 {
		segment = w.heap.Add(base, size)
	}
	allocated, err := gpu.Share(ctx, host, base != 0)
	if short := slices.Index(allocated, false); short >= 0 {
		err = unsupportedf([]int{short}, "NVSHMEM has no room for %d more bytes of symmetric memory on rank %d", size, short)
		if !slices.Contains(allocated, true) {
			return err
		}
	}
	if err != nil {
		w.lib.Break(err) // the PEs' heaps may differ
		return err
	}
	w.heap.Free(segment)
	return nil
}

// allocate is called by all ranks. It returns a region of which the first zeros bytes are
// that, or [backends.ErrUnsupported] on all ranks if one has no room from firstSegment on.
func (t *team) allocate(ctx context.Context, host gpu.Host, size, zeros, firstSegment int) (*region, error) {
	ledgers, err := gpu.Share(ctx, host, t.heap.Ledger())
	if err != nil {
		return nil, err
	}
	for r, ledger := range ledgers {
		t.heap.Learn(t.pes[r], ledger)
	}
	blocks, short, err := t.take(ctx, host, size, zeros, firstSegment)
	if short >= 0 && t.isWhole() {
		growth := heap.Round(max(size, t.reserve/8))
		if err := exclusively(ctx, host, func() error { return t.grow(ctx, host, growth) }); err != nil {
			return nil, err
		}
		blocks, short, err = t.take(ctx, host, size, zeros, firstSegment)
	}
	if short >= 0 {
		return nil, unsupportedf([]int{short}, "rank %d has no room for %d bytes in the %d MiB of NVSHMEM's heap that subgroups share: raise %s",
			short, size, t.reserve>>20, setting.NVSHMEMReserve)
	}
	if err != nil {
		return nil, err
	}
	return t.locate(blocks, size)
}
