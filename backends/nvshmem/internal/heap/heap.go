// Package heap hands out one PE's copy of symmetric memory.
//
// NVSHMEM allocates and frees only with all of a world's PEs, which a subgroup does not have, and
// which nobody can after a death. So segments are allocated ahead and kept, and each PE cuts up its
// own copy as it likes. A block is reached by its [Place], which its owner tells the others.
package heap

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"lccl/internal/cuda"
)

// Alignment is that of every block within its segment, and of torch's own tensors.
const Alignment = 512

// A Place means the same on every PE.
type Place struct{ Segment, Offset int }

// Compare orders places by segment, and then by offset.
func (p Place) Compare(q Place) int {
	return cmp.Or(cmp.Compare(p.Segment, q.Segment), cmp.Compare(p.Offset, q.Offset))
}

// A Block is a run of a segment.
type Block struct {
	Place
	Size int
	// Serial numbers the blocks that a PE has taken, from 1.
	Serial uint64
}

type segment struct {
	base cuda.Pointer
	size int
}

// A retiree is a block that other PEs may still touch, each until it has retired a block of its own.
type retiree struct {
	Block
	partners map[int]uint64 // of a PE, that block's serial
}

// A Heap may be used from any goroutine. The zero Heap is empty.
type Heap struct {
	mu       sync.Mutex
	segments []segment
	free     []Block // in order, and never adjacent
	serial   uint64
	live     map[uint64]bool
	retired  []retiree
}

// Add appends a segment, whose size is a multiple of Alignment. All PEs add the same ones in the
// same order. The segment is returned as a block, to be given to Free once all PEs have it.
func (h *Heap) Add(base cuda.Pointer, size int) Block {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.segments = append(h.segments, segment{base, size})
	return Block{Place: Place{Segment: len(h.segments) - 1}, Size: size}
}

// Address returns the symmetric address of size bytes at p, if they lie in a segment.
func (h *Heap) Address(p Place, size int) (_ cuda.Pointer, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.Segment < 0 || p.Segment >= len(h.segments) || p.Offset < 0 || p.Offset > h.segments[p.Segment].size-size {
		return 0, false
	}
	return h.segments[p.Segment].base.Add(p.Offset), true
}

// Holds reports whether size bytes at an address lie in a segment.
func (h *Heap) Holds(p cuda.Pointer, size int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.ContainsFunc(h.segments, func(s segment) bool { return s.base <= p && p.Add(size) <= s.base.Add(s.size) })
}

// Round returns how much of a segment a block of size bytes takes.
func Round(size int) int { return max((size+Alignment-1)/Alignment, 1) * Alignment }

// Take returns the first block of size bytes that is free, from firstSegment on.
func (h *Heap) Take(size, firstSegment int) (_ Block, ok bool) {
	return h.TakeFrom(size, Place{Segment: firstSegment})
}

// TakeFrom returns the first block of size bytes that is free, from an aligned place on.
func (h *Heap) TakeFrom(size int, first Place) (_ Block, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	size = Round(size)
	skipped := func(b Block) int {
		if b.Segment == first.Segment && b.Offset < first.Offset {
			return first.Offset - b.Offset
		}
		return 0
	}
	i := slices.IndexFunc(h.free, func(b Block) bool { return b.Segment >= first.Segment && b.Size-skipped(b) >= size })
	if i < 0 {
		return Block{}, false
	}
	h.serial++
	run := h.free[i]
	before := Block{Place: run.Place, Size: skipped(run)}
	taken := Block{Place{run.Segment, run.Offset + before.Size}, size, h.serial}
	after := Block{Place: Place{run.Segment, taken.Offset + size}, Size: run.Size - before.Size - size}
	h.free = slices.Replace(h.free, i, i+1, slices.DeleteFunc([]Block{before, after}, func(b Block) bool { return b.Size == 0 })...)
	if h.live == nil {
		h.live = map[uint64]bool{}
	}
	h.live[h.serial] = true
	return taken, true
}

// Free gives back a block that no PE will touch again.
func (h *Heap) Free(b Block) { h.Retire(b, nil) }

// Retire says that this PE is done with a block, and with its partners' blocks, whose serials are
// given by PE. The block is free once [Heap.Learn] has seen that all the partners are done too.
func (h *Heap) Retire(b Block, partners map[int]uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.live, b.Serial)
	if len(partners) == 0 {
		h.release(b)
	} else {
		h.retired = append(h.retired, retiree{b, maps.Clone(partners)})
	}
}

func (h *Heap) release(b Block) {
	i, _ := slices.BinarySearchFunc(h.free, b, func(x, y Block) int { return x.Compare(y.Place) })
	h.free = slices.Insert(h.free, i, b)
	for _, left := range []int{i, i - 1} {
		if left >= 0 && left+1 < len(h.free) {
			if x, y := &h.free[left], h.free[left+1]; x.Segment == y.Segment && x.Offset+x.Size == y.Offset {
				x.Size += y.Size
				h.free = slices.Delete(h.free, left+1, left+2)
			}
		}
	}
}

// A Ledger says which blocks a PE is done with: all whose serials are Below, but for the Live.
type Ledger struct {
	Below uint64
	Live  []uint64
}

// maxLive keeps a Ledger within what ranks can share.
const maxLive = 80

// Ledger returns this PE's.
func (h *Heap) Ledger() Ledger {
	h.mu.Lock()
	defer h.mu.Unlock()
	live := slices.Sorted(maps.Keys(h.live))
	if len(live) > maxLive {
		return Ledger{live[maxLive], live[:maxLive]}
	}
	return Ledger{h.serial + 1, live}
}

// Learn takes in another PE's ledger, and frees the blocks that waited only for that.
func (h *Heap) Learn(pe int, l Ledger) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.retired = slices.DeleteFunc(h.retired, func(r retiree) bool {
		if serial := r.partners[pe]; serial < l.Below && !slices.Contains(l.Live, serial) {
			delete(r.partners, pe)
		}
		if len(r.partners) == 0 {
			h.release(r.Block)
		}
		return len(r.partners) == 0
	})
}
