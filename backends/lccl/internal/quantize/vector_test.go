//go:build amd64 || arm64

package quantize

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
)

// requireTwins checks that compute gives the same bytes with the vector kernels as without them.
func requireTwins(t *testing.T, compute func() []byte) {
	t.Helper()
	if vectorLen != Block {
		t.Skip("this CPU runs no vector kernels")
	}
	got := compute()
	vectorLen = -1
	defer func() { vectorLen = Block }()
	for i, want := range compute() {
		if got[i] != want {
			t.Fatalf("byte %d is %#x, but %#x in plain Go", i, got[i], want)
		}
	}
}

func floatsIn(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

func randomBytes(random *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(random.Uint32())
	}
	return b
}

// everyStep returns all that the three functions make of src.
func everyStep(dtype backends.DType, src, residual []byte) []byte {
	size := Size(len(src) / dtype.Size())
	alone, fed, sum, left := make([]byte, size), make([]byte, size), make([]byte, len(src)), slices.Clone(residual)
	Encode(alone, src, dtype, nil)
	Encode(fed, src, dtype, floatsIn(left))
	Remember(floatsIn(left), src, dtype, fed)
	Sum(sum, dtype, [][]byte{alone, fed, alone}, []float32{1, 1.0 / 3, -0.25})
	return slices.Concat(alone, fed, left, sum)
}

func TestVectorKernelsMatchTheirTwins(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, random *rand.Rand) {
		const count = 64 * Block
		// Halfway between two codes, where a block's scale is 126.
		ties := make([]float64, count)
		for i := range ties {
			ties[i] = min(float64(random.IntN(300)-126)+0.5, 126)
		}
		for _, src := range [][]byte{f.pack(draw(f, random, count)), f.pack(ties), randomBytes(random, count*f.size())} {
			for _, residual := range [][]byte{formats[2].pack(draw(f, random, count)), randomBytes(random, 4*count)} {
				requireTwins(t, func() []byte { return everyStep(f.dtype, src, residual) })
			}
		}
	})
}

func TestEvery16BitFloatMatchesItsTwin(t *testing.T) {
	var all []byte
	for bits := range math.MaxUint16 + 1 {
		all = binary.LittleEndian.AppendUint16(all, uint16(bits))
	}
	for _, dtype := range []backends.DType{backends.Float16, backends.BFloat16} {
		requireTwins(t, func() []byte { return everyStep(dtype, all, make([]byte, 2*len(all))) })
	}
}

// A peer's bytes are not checked, so any of them must be safe to decode.
func FuzzSum(f *testing.F) {
	f.Add(randomBytes(rand.New(rand.NewPCG(1, 2)), Size(40*Block)), float32(1))
	for _, scale := range []uint32{0, 1, 0x7f80_0000, 0x7f80_0001, 0xff7f_ffff, 0x3f80_8000, 0x3f81_8000, 0x3f80_1000} {
		block := binary.LittleEndian.AppendUint32(nil, scale)
		for code := range Block {
			block = append(block, byte(code))
		}
		f.Add(block, float32(0.5))
	}
	f.Fuzz(func(t *testing.T, source []byte, weight float32) {
		for _, format := range formats {
			requireTwins(t, func() []byte {
				sum := make([]byte, len(source)/Size(Block)*Block*format.size())
				Sum(sum, format.dtype, [][]byte{source}, []float32{weight})
				return sum
			})
		}
	})
}

func TestKernelsStayInsideTheirSlices(t *testing.T) {
	page := unix.Getpagesize()
	// fenced returns n bytes that end where the memory does, or that start where it does.
	fenced := func(n int, atEnd bool) []byte {
		mapping, err := unix.Mmap(-1, 0, 3*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(mapping)) })
		usable := mapping[page : 2*page]
		require.NoError(t, unix.Mprotect(usable, unix.PROT_READ|unix.PROT_WRITE))
		if atEnd {
			return usable[page-n:]
		}
		return usable[:n]
	}
	for _, f := range formats {
		for _, atEnd := range []bool{false, true} {
			want := f.pack(slices.Repeat([]float64{3}, Block))
			data, block, residual := fenced(len(want), atEnd), fenced(Size(Block), atEnd), floatsIn(fenced(4*Block, atEnd))
			copy(data, want)
			Encode(block, data, f.dtype, residual)
			Remember(residual, data, f.dtype, block)
			clear(data)
			Sum(data, f.dtype, [][]byte{block}, nil)
			require.Equal(t, want, data)
		}
	}
}
