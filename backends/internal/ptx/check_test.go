package ptx

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAChecksumSeesEveryChangeAtAnyAlignment(t *testing.T) {
	b, random := newBench(t), rand.NewChaCha8([32]byte{})
	checksum := func(data []byte, skew int) uint64 {
		sum, memory := b.Upload(make([]byte, 8)), b.Upload(slices.Concat(make([]byte, skew), data, []byte{byte(skew)}))
		run(b, b.kernels.Checksum, Checksum{Data: memory.Add(skew), Size: len(data), Sum: sum})
		return b.word(sum)
	}
	for _, size := range []int{1, 8, 23, 32, 70_001} {
		data := make([]byte, size)
		_, _ = random.Read(data)
		want := checksum(data, 0)
		for _, skew := range []int{1, 4, 8} {
			require.Equal(t, want, checksum(data, skew), "%d bytes at %d", size, skew)
		}
		for _, at := range []int{0, size / 2, size - 1} {
			changed := slices.Clone(data)
			changed[at] ^= 0x80
			require.NotEqual(t, want, checksum(changed, 0), "byte %d of %d", at, size)
		}
		if size >= 16 {
			require.NotEqual(t, want, checksum(slices.Concat(data[8:16], data[:8], data[16:]), 0), "swapped words of %d bytes", size)
		}
	}
}

func TestAStampIsNewEachTimeAndWithheldAfterAFailure(t *testing.T) {
	b := newBench(t)
	at, count, failed := b.Upload(make([]byte, 40)), b.Upload(make([]byte, 8)), b.Upload(make([]byte, 8))
	stamp := func() (c Check) {
		run(b, b.kernels.Stamp, Stamp{At: at, Count: count, Failed: failed, Weights: Check{Label: 7, Sum: 1, ExpectedLabel: 8, ExpectedSum: 3, Source: 9}})
		_, err := binary.Decode(b.Read(at, 40), binary.LittleEndian, &c)
		require.NoError(t, err)
		return c
	}
	first, second := stamp(), stamp()
	require.Equal(t, Check{Label: 7, Sum: first.Sum | 1, ExpectedLabel: 8, ExpectedSum: 3 * first.Sum, Source: 9}, first)
	require.NotEqual(t, first.Sum, second.Sum)
	b.Write(failed, binary.LittleEndian.AppendUint64(nil, Failed))
	last := stamp()
	require.Zero(t, last.Sum)
	require.NotZero(t, last.ExpectedSum)
}
