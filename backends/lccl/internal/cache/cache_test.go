package cache

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCopiesAreExactAtAnyAlignment(t *testing.T) {
	rng, source := rand.New(rand.NewPCG(1, 2)), make([]byte, 1<<20+3*leastStreamed)
	for i := range source {
		source[i] = byte(1 + rng.IntN(255))
	}
	var copier Copier
	original := bytes.Clone(source)
	take := func(dst, src []byte) { Take(dst, src, rng.IntN(2) == 0) }
	for i := range 1000 {
		size, from, to := rng.IntN([]int{400, 2 * leastStreamed}[i%2]), rng.IntN(200), rng.IntN(200)
		if i%49 == 0 {
			size += 1 << 20
		}
		for _, copyBy := range []func(dst, src []byte){Stream, Keep, copier.Copy, take} {
			got, want := make([]byte, size+400), make([]byte, size+400)
			Claim(got)
			Fetch(source[from:][:size])
			copyBy(got[to:][:size], source[from:][:size])
			copy(want[to:], original[from:][:size])
			require.True(t, bytes.Equal(want, got), "%d bytes from %d to %d", size, from, to)
		}
	}
	require.True(t, bytes.Equal(original, source))
}

func TestSwapsAreExactAtAnyAlignment(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	rng := rand.New(random)
	for i := range 1000 {
		const third = 5200
		got := make([]byte, 3*third)
		_, _ = random.Read(got)
		want := bytes.Clone(got)
		size, dst, cell, src := rng.IntN([]int{400, 5000}[i%2]), rng.IntN(200), third+rng.IntN(200), 2*third+rng.IntN(200)
		Swap(got[dst:][:size], got[cell:][:size], got[src:][:size], rng.IntN(2) == 0)
		copy(want[dst:], want[cell:][:size])
		copy(want[cell:], want[src:][:size])
		require.True(t, bytes.Equal(want, got), "%d bytes at %d, %d and %d", size, dst, cell, src)
	}
}

func TestASwapBesideACopyIsExactAtAnyAlignment(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	rng := rand.New(random)
	for i := range 1000 {
		const fifth = 5200
		got := make([]byte, 5*fifth)
		_, _ = random.Read(got)
		want, size := bytes.Clone(got), rng.IntN([]int{400, 5000}[i%2])
		var at [5]int
		for k := range at {
			at[k] = k*fifth + rng.IntN(200)
		}
		if i%3 == 0 {
			at[2] = at[1]
		}
		of := func(memory []byte, k int) []byte { return memory[at[k]:][:size] }
		SwapAndCopy(of(got, 0), of(got, 1), of(got, 2), of(got, 3), of(got, 4))
		copy(of(want, 0), of(want, 1))
		copy(of(want, 1), of(want, 2))
		copy(of(want, 3), of(want, 4))
		require.True(t, bytes.Equal(want, got), "%d bytes at %v", size, at)
	}
}

func TestAWeaveCopiesAllAndWorksOnEachByteOnce(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	rng := rand.New(random)
	for i := range 1000 {
		const half = 5200
		got := make([]byte, 2*half)
		_, _ = random.Read(got)
		want, most := bytes.Clone(got), []int{200, 5000}[i%2]
		size, dst, src, step := rng.IntN(most), rng.IntN(200), half+rng.IntN(200), 64<<rng.IntN(4)
		operand, worked := make([]byte, rng.IntN(most)), 0
		Weave(got[dst:][:size], got[src:][:size], operand, operand, step, func(from, to int) {
			require.Equal(t, worked, from)
			require.Zero(t, from%step, "an element would be cut")
			worked = to
		})
		copy(want[dst:], want[src:][:size])
		require.True(t, bytes.Equal(want, got), "%d bytes from %d to %d by %d", size, src, dst, step)
		require.Len(t, operand, worked)
	}
}

func TestACopierFollowsTheCosts(t *testing.T) {
	const chunk, copies = 96 << 10, 20_000
	var c Copier
	for _, tc := range []struct {
		plain, streamed float64
		streams         bool
	}{{30, 45, false}, {230, 45, true}, {60, 45, false}, {130, 45, true}} {
		right := 0
		for i := range copies {
			cost := map[bool]float64{false: tc.plain, true: tc.streamed}[c.way()]
			if c.way() == tc.streams {
				right++
			}
			if i%3 == 0 {
				cost *= 100 // an interruption
			}
			c.note(chunk, cost)
		}
		assert.Greater(t, right, copies*9/10, "%+v", tc)
	}
}
