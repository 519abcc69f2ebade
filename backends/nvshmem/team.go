package nvshmem

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/housekeeping"
	"lccl/backends/nvshmem/internal/heap"
	"lccl/internal/cuda"
)

// A team is a group's ranks, as PEs of the world. Making one involves no other PE.
type team struct {
	*world
	rank int
	pes  []int
	// wantsNative is LCCL_NVSHMEM_NATIVE, on which the ranks agree.
	wantsNative bool
}

func (t *team) size() int     { return len(t.pes) }
func (t *team) isWhole() bool { return len(t.pes) == t.PEs }

// A region is a block of the heap on each rank of a team, all of one size.
type region struct {
	own      heap.Block
	partners map[int]uint64
	// Each rank's block has an address for NVSHMEM's calls, and one for kernels, which is 0 unless it is mapped.
	symmetric, mapped []cuda.Pointer
}

// The heap's first segment is the reserve, which is all that subgroups may find.
const (
	anySegment    = 0
	beyondReserve = 1
)

// take returns each rank's new block, or else the first rank that is short of one.
func (t *team) take(ctx context.Context, host gpu.Host, size, zeros, firstSegment int) (_ []heap.Block, short int, err error) {
	mine, taken := t.heap.Take(size, firstSegment)
	if taken {
		at, _ := t.heap.Address(mine.Place, size)
		if err := complete(ctx, t.device, func(s cuda.Stream) error { return s.Zero(at, zeros) }); err != nil {
			return nil, -1, err
		}
	}
	blocks, err := gpu.Share(ctx, host, mine)
	if short = slices.Index(blocks, heap.Block{}); short >= 0 && taken {
		t.heap.Free(mine)
	}
	return blocks, short, err
}

// takeAligned returns the address of a block that is at the same place on all ranks, as NVSHMEM's
// collectives need, or else the first rank that is short of one. Each round starts further on.
func (t *team) takeAligned(ctx context.Context, host gpu.Host, size int) (_ cuda.Pointer, short int, err error) {
	for first := (heap.Place{}); ; {
		mine, taken := t.heap.TakeFrom(size, first)
		blocks, err := gpu.Share(ctx, host, mine)
		short = slices.Index(blocks, heap.Block{})
		if err == nil && short < 0 && !slices.ContainsFunc(blocks, func(b heap.Block) bool { return b.Place != mine.Place }) {
			address, _ := t.heap.Address(mine.Place, size)
			return address, -1, nil
		}
		if taken {
			t.heap.Free(mine)
		}
		if err != nil || short >= 0 {
			return 0, short, err
		}
		first = slices.MaxFunc(blocks, func(a, b heap.Block) int { return a.Compare(b.Place) }).Place
	}
}

func (t *team) locate(blocks []heap.Block, size int) (*region, error) {
	r := &region{own: blocks[t.rank], partners: map[int]uint64{}}
	for rank, block := range blocks {
		symmetric, ok := t.heap.Address(block.Place, size)
		if !ok {
			return nil, backends.Faultf(backends.ErrMismatch, []int{rank}, "rank %d's memory lies outside NVSHMEM's heap", rank)
		}
		mapped := symmetric
		if rank != t.rank {
			var err error
			if mapped, err = t.lib.Mapped(symmetric, t.pes[rank]); err != nil {
				return nil, err
			}
			r.partners[t.pes[rank]] = block.Serial
		}
		r.symmetric, r.mapped = append(r.symmetric, symmetric), append(r.mapped, mapped)
	}
	return r, nil
}

// retire is for a region that nothing of this rank's will touch again. It waits for no rank.
func (t *team) retire(r *region) { t.heap.Retire(r.own, r.partners) }

// complete is [housekeeping.Run], with an error that says what it was waiting for.
func complete(ctx context.Context, device *cuda.Device, work func(cuda.Stream) error) error {
	err := housekeeping.Run(ctx, device, work)
	if err != nil && errors.Is(err, context.Cause(ctx)) {
		return connecting.GivenUp(ctx, nil, "the GPU")
	}
	return err
}

// reach waits until the device has reached an event, or ctx ends.
func reach(ctx context.Context, event cuda.Event) error {
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 2*time.Millisecond) {
		if done, err := event.Reached(); done || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return connecting.GivenUp(ctx, nil, "the GPU")
		}
		time.Sleep(pause)
	}
}

// A sideStream is a stream of our own, and an event to mark its end.
type sideStream struct {
	cuda.Stream
	end cuda.Event
}

func newSideStream() (s sideStream, err error) {
	if s.Stream, err = cuda.NewStream(); err != nil {
		return s, err
	}
	if s.end, err = cuda.NewEvent(); err != nil {
		_ = s.Destroy() // the first failure matters more
	}
	return s, err
}

func (s sideStream) destroy() error { return cmp.Or(s.end.Destroy(), s.Destroy()) }
