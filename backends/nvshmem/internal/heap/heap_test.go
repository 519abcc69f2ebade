package heap_test

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"lccl/backends/nvshmem/internal/heap"
	"lccl/internal/cuda"
)

const unit = heap.Alignment

func newHeap(units ...int) *heap.Heap {
	h := new(heap.Heap)
	for i, n := range units {
		h.Free(h.Add(cuda.Pointer(i+1)<<32, n*unit))
	}
	return h
}

// The oracle has a byte for each unit of each segment, which is 1 while it is taken.
func TestTakesTheFirstFit(t *testing.T) {
	rng, h := rand.New(rand.NewPCG(1, 2)), newHeap(40, 25)
	oracle := [][]byte{make([]byte, 40), make([]byte, 25)}
	mark := func(b heap.Block, value byte) {
		copy(oracle[b.Segment][b.Offset/unit:], bytes.Repeat([]byte{value}, b.Size/unit))
	}
	var taken []heap.Block
	for range 5000 {
		if len(taken) > 0 && rng.IntN(5) < 2 {
			i := rng.IntN(len(taken))
			h.Free(taken[i])
			mark(taken[i], 0)
			taken = slices.Delete(taken, i, i+1)
			continue
		}
		units, first, firstUnit := 1+rng.IntN(12), rng.IntN(2), rng.IntN(2)*rng.IntN(25)
		var want []heap.Place
		for segment, skip := first, firstUnit; segment < len(oracle); segment, skip = segment+1, 0 {
			if at := bytes.Index(oracle[segment][skip:], make([]byte, units)); at >= 0 {
				want = append(want, heap.Place{Segment: segment, Offset: (skip + at) * unit})
			}
		}
		b, ok := h.TakeFrom(units*unit-rng.IntN(unit), heap.Place{Segment: first, Offset: firstUnit * unit})
		if require.Equal(t, want != nil, ok); ok {
			require.Equal(t, want[0], b.Place)
			require.Equal(t, units*unit, b.Size)
			mark(b, 1)
			taken = append(taken, b)
		}
	}
}

func TestAddressesStayWithinSegments(t *testing.T) {
	h := newHeap(1, 2)
	p, ok := h.Address(heap.Place{Segment: 1, Offset: unit}, unit)
	require.True(t, ok)
	require.Equal(t, cuda.Pointer(2<<32+unit), p)
	require.True(t, h.Holds(p, unit))
	require.False(t, h.Holds(p, unit+1))
	require.False(t, h.Holds(2<<32-1, 2))
	for _, outside := range []heap.Place{{Segment: -1}, {Segment: 2}, {Offset: -1}, {Offset: 1}, {Offset: 1<<63 - 1}} {
		_, ok := h.Address(outside, unit)
		require.False(t, ok, "%+v", outside)
	}
}

func TestARetiredBlockWaitsForEveryPartner(t *testing.T) {
	mine, near, far := newHeap(1), newHeap(1), newHeap(500)
	isFree := func() bool {
		mine.Learn(1, near.Ledger())
		mine.Learn(2, far.Ledger())
		_, ok := mine.Take(1, 0)
		return ok
	}
	tooEarly := far.Ledger()
	var others []heap.Block
	for range 400 {
		b, _ := far.Take(1, 0)
		others = append(others, b)
	}
	block, _ := mine.Take(1, 0)
	nears, _ := near.Take(1, 0)
	fars, _ := far.Take(1, 0)
	mine.Retire(block, map[int]uint64{1: nears.Serial, 2: fars.Serial})
	require.False(t, isFree())

	near.Retire(nears, map[int]uint64{0: block.Serial})
	mine.Learn(2, tooEarly)
	require.False(t, isFree(), "a ledger that is old, or has no room for the block, does not free it")
	shared, err := json.Marshal(far.Ledger())
	require.NoError(t, err)
	require.Less(t, len(shared), 1024)

	for _, b := range others[1:] {
		far.Free(b)
	}
	require.False(t, isFree())
	far.Free(fars)
	require.True(t, isFree())
}
