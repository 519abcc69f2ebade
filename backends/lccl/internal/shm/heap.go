package shm

import (
	"context"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
)

// A Heap is a file apart from the segment, with an equal share for each rank of the host.
//
// Unlike the segment, it stays mapped in a forked child, whose tensors may be in it.
type Heap struct {
	memory []byte
	share  int
	fd     int // open until Reserve
}

// heapShare returns size in whole pages, unless the host could never hold that for each of ranks.
// The kernel would not refuse it, but end some process when the memory ran out.
func heapShare(ranks, size int) (int, error) {
	var info unix.Sysinfo_t
	room := math.MaxInt / 2
	if unix.Sysinfo(&info) == nil {
		room = int(info.Totalram+info.Totalswap) * int(info.Unit)
	}
	if size > room/ranks {
		return 0, backends.Faultf(backends.ErrSystem, nil,
			"%d MiB for each of the host's %d ranks is more than its memory of %d MiB", size>>20, ranks, room>>20)
	}
	return roundUp(size, os.Getpagesize()), nil
}

// NewHeap returns a heap with at least size bytes for each of ranks.
func NewHeap(ranks, size int) (*Heap, error) {
	share, err := heapShare(ranks, size)
	if err != nil {
		return nil, err
	}
	fd, err := createFile(ranks * share)
	if err != nil {
		return nil, err
	}
	return mapHeap(fd, ranks, share)
}

// Offer hands h to every member that calls until the provider is closed, which must be before h is reserved.
func (d *Provider) Offer(h *Heap) { d.offer(h.fd) }

// JoinHeap maps, as rank, the heap that the clique's rank leader offers.
func JoinHeap(ctx context.Context, secret auth.Secret, leader, rank, ranks, size int) (*Heap, error) {
	share, err := heapShare(ranks, size)
	if err != nil {
		return nil, err
	}
	fd, err := fetch(ctx, secret, address(secret, leader), rank)
	if err != nil {
		return nil, err
	}
	return mapHeap(fd, ranks, share)
}

func mapHeap(fd, ranks, share int) (*Heap, error) {
	memory, err := mapFile(fd, ranks*share)
	if err != nil {
		closeDescriptor(fd)
		return nil, err
	}
	return &Heap{memory: memory, share: share, fd: fd}, nil
}

// Reserve gives rank's share its memory now, when the lack of it is an error and not a
// SIGBUS. The owner calls it, so that the memory is on its NUMA node, and only once.
func (h *Heap) Reserve(ctx context.Context, rank int) error {
	const step = 4 << 20 // a signal may undo a call, so none is long
	defer h.closeFile()
	for done := 0; done < h.share; done += step {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := allocate(h.fd, rank*h.share+done, min(step, h.share-done)); err != nil {
			return systemError(fmt.Sprintf("allocating %d KiB of symmetric memory", h.share>>10), err)
		}
	}
	return nil
}

// Share returns rank's memory.
func (h *Heap) Share(rank int) []byte { return h.memory[rank*h.share:][:h.share:h.share] }

// Close unmaps the heap. Its memory goes back when every rank has.
func (h *Heap) Close() {
	h.closeFile()
	_ = unix.Munmap(h.memory) // fails only for a range that is not mapped
}

func (h *Heap) closeFile() {
	if h.fd >= 0 {
		closeDescriptor(h.fd)
		h.fd = -1
	}
}
