package backends_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

// A view is a buffer, with the place in one memory of each of its bytes.
type view struct {
	backends.Buffer
	places []int
}

// randomView builds a buffer in every way that there is, nested up to depth.
func randomView(t *testing.T, rng *rand.Rand, memory []byte, dtype backends.DType, depth int) view {
	width := dtype.Size()
	var v view
	var err error
	switch rng.IntN(2 + 2*min(depth, 1)) {
	case 0:
		start, size := rng.IntN(len(memory)/2), rng.IntN(12)*width
		v.Buffer, err = backends.Bytes(memory[start:start+size], dtype)
		for i := range size {
			v.places = append(v.places, start+i)
		}
	case 1:
		start, axes := rng.IntN(64), rng.IntN(5)
		shape, strides := make([]int, axes), make([]int, axes)
		dense := 1
		for i := axes - 1; i >= 0; i-- {
			shape[i] = []int{0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4}[rng.IntN(12)]
			strides[i] = []int{0, 1, dense, dense, dense, dense + 1, 2 * dense, rng.IntN(9)}[rng.IntN(8)]
			dense = max(strides[i]*shape[i], 1)
		}
		v.Buffer, err = backends.Strided(memory[start:], dtype, shape, strides)
		for _, element := range elementsOf(shape, strides) {
			for i := range width {
				v.places = append(v.places, start+element*width+i)
			}
		}
	case 2:
		var parts []backends.Buffer
		for range 1 + rng.IntN(4) {
			part := randomView(t, rng, memory, dtype, depth-1)
			parts, v.places = append(parts, part.Buffer), append(v.places, part.places...)
		}
		v.Buffer, err = backends.Join(parts...)
	default:
		whole := randomView(t, rng, memory, dtype, depth-1)
		offset, n := randomRange(rng, whole)
		v = view{whole.Section(offset, n), whole.places[offset : offset+n]}
	}
	require.NoError(t, err)
	return v
}

func elementsOf(shape, strides []int) []int {
	if len(shape) == 0 {
		return []int{0}
	}
	var all []int
	for i := range shape[0] {
		for _, inner := range elementsOf(shape[1:], strides[1:]) {
			all = append(all, i*strides[0]+inner)
		}
	}
	return all
}

func randomRange(rng *rand.Rand, v view) (offset, n int) {
	width := v.DType().Size()
	count := len(v.places) / width
	if rng.IntN(4) == 0 {
		return 0, count * width
	}
	first := rng.IntN(count + 1)
	return first * width, rng.IntN(count-first+1) * width
}

func distinct(places []int) bool { return len(unique(places)) == len(places) }

func TestBuffersAgainstIndexArithmetic(t *testing.T) {
	const seed = 1
	rng, source := rand.New(rand.NewPCG(seed, 0)), rand.NewChaCha8([32]byte{seed})
	memory := make([]byte, 1<<17)
	_, _ = source.Read(memory)
	want := slices.Clone(memory)
	dtypes := []backends.DType{backends.Uint8, backends.Float16, backends.Int32, backends.Float64, backends.Complex128}
	for round := range 3000 {
		dtype := dtypes[rng.IntN(len(dtypes))]
		v := randomView(t, rng, memory, dtype, 3)
		require.Equal(t, dtype, v.DType(), "round %d", round)
		require.Equal(t, len(v.places), v.Size(), "round %d", round)
		require.Equal(t, len(v.places)/dtype.Size(), v.Len(), "round %d", round)

		offset, n := randomRange(rng, v)
		places := v.places[offset : offset+n]
		flat, expected := make([]byte, n), make([]byte, n)
		for i, place := range places {
			expected[i] = want[place]
		}
		v.Load(flat, offset)
		require.Equal(t, expected, flat, "round %d: Load", round)

		if window := v.Window(offset, n); window != nil {
			require.Len(t, window, n, "round %d", round)
			for i, place := range places {
				require.True(t, &window[i] == &memory[place], "round %d: Window", round)
			}
		}

		if distinct(v.places) {
			_, _ = source.Read(flat)
			v.Store(flat, offset)
			for i, place := range places {
				want[place] = flat[i]
			}
		}
		require.True(t, string(want) == string(memory), "round %d: Store", round)

		require.True(t, v.Aliased() || distinct(v.places), "round %d: Aliased", round)

		other := randomView(t, rng, memory, dtype, 1)
		require.Equal(t, v.Overlaps(other.Buffer), other.Overlaps(v.Buffer), "round %d", round)
		if !distinct(slices.Concat(unique(v.places), unique(other.places))) {
			require.True(t, v.Overlaps(other.Buffer), "round %d: Overlaps", round)
		}
	}
}

func unique(places []int) []int { return slices.Compact(slices.Sorted(slices.Values(places))) }

func strided(t *testing.T, data []byte, shape, strides []int) backends.Buffer {
	b, err := backends.Strided(data, backends.Uint8, shape, strides)
	require.NoError(t, err)
	return b
}

func join(t *testing.T, buffers ...backends.Buffer) backends.Buffer {
	b, err := backends.Join(buffers...)
	require.NoError(t, err)
	return b
}

func TestSlice(t *testing.T) {
	for dtype, b := range map[backends.DType]backends.Buffer{
		backends.Bool: backends.Slice(make([]bool, 3)),
		backends.Int8: backends.Slice(make([]int8, 3)), backends.Uint8: backends.Slice(make([]uint8, 3)),
		backends.Int16: backends.Slice(make([]int16, 3)), backends.Uint16: backends.Slice(make([]uint16, 3)),
		backends.Int32: backends.Slice(make([]int32, 3)), backends.Uint32: backends.Slice(make([]uint32, 3)),
		backends.Int64: backends.Slice(make([]int64, 3)), backends.Uint64: backends.Slice(make([]uint64, 3)),
		backends.Float32: backends.Slice(make([]float32, 3)), backends.Float64: backends.Slice(make([]float64, 3)),
		backends.Complex64:  backends.Slice(make([]complex64, 3)),
		backends.Complex128: backends.Slice(make([]complex128, 3)),
	} {
		assert.Equal(t, dtype, b.DType())
		assert.Equal(t, 3, b.Len())
		assert.Equal(t, 3*dtype.Size(), b.Size())
	}
	values := []uint16{1, 2, 3}
	backends.Slice(values).Store([]byte{0x34, 0x12}, 2)
	assert.Equal(t, []uint16{1, 0x1234, 3}, values)
}

func TestEmptyBuffers(t *testing.T) {
	some := backends.Slice(make([]byte, 4))
	for _, b := range []backends.Buffer{
		{}, backends.Slice[float32](nil), join(t), join(t, some.Section(4, 0), some.Section(1, 0)),
		strided(t, nil, []int{3, 0}, []int{5, 1}),
	} {
		assert.Zero(t, b.Size())
		assert.Zero(t, b.Len())
		assert.Empty(t, b.Window(0, 0))
		assert.Zero(t, b.Section(0, 0).Size())
		assert.True(t, b.Writable())
		assert.False(t, b.Overlaps(b) || b.Overlaps(some))
		b.Load(nil, 0)
		b.Store(nil, 0)
	}
}

func TestWindowAvoidsCopies(t *testing.T) {
	data := make([]byte, 64)
	assert.Len(t, strided(t, data, []int{2, 1, 3, 4}, []int{12, 99, 4, 1}).Window(0, 24), 24)
	assert.Nil(t, strided(t, data, []int{3, 4}, []int{1, 3}).Window(0, 12))
	two := join(t, backends.Slice(data[:8]), backends.Slice(data[16:24]))
	assert.Len(t, two.Window(8, 8), 8)
	assert.Nil(t, two.Window(7, 2))
}

func TestOverlaps(t *testing.T) {
	data := make([]byte, 64)
	part := func(from, to int) backends.Buffer { return backends.Slice(data[from:to]) }
	assert.True(t, part(0, 9).Overlaps(part(8, 16)))
	assert.False(t, part(0, 8).Overlaps(part(8, 16)))
	assert.False(t, join(t, part(0, 8), part(16, 24)).Overlaps(part(8, 16)))
	everyFourth := strided(t, data[8:], []int{3}, []int{4})
	assert.True(t, everyFourth.Overlaps(part(9, 10)), "gaps count")
	assert.True(t, everyFourth.Overlaps(part(16, 17)))
	assert.False(t, everyFourth.Overlaps(part(17, 64)) || everyFourth.Overlaps(part(0, 8)))
}

func TestWritable(t *testing.T) {
	data := make([]byte, 64)
	expanded := strided(t, data, []int{3, 4}, []int{0, 1})
	assert.False(t, expanded.Writable())
	assert.False(t, join(t, backends.Slice(data[32:]), expanded).Writable())
	assert.True(t, strided(t, data, []int{1, 4}, []int{0, 2}).Writable(), "an axis of one repeats nothing")
	assert.True(t, strided(t, data, []int{3, 4}, []int{1, 3}).Writable())
}

func TestBadBuffersAreRefused(t *testing.T) {
	data := make([]byte, 24)
	refused := func(words string) func(backends.Buffer, error) {
		return func(_ backends.Buffer, err error) {
			t.Helper()
			assert.ErrorIs(t, err, backends.ErrInvalid)
			assert.ErrorContains(t, err, words)
		}
	}
	refused("dtype(0)")(backends.Bytes(data, 0))
	refused("24 bytes")(backends.Bytes(data, backends.Complex128))
	refused("dtype(200)")(backends.Strided(data, 200, nil, nil))
	refused("strides")(backends.Strided(data, backends.Int32, []int{2, 3}, []int{1}))
	refused("negative")(backends.Strided(data, backends.Int32, []int{-1}, []int{1}))
	refused("negative")(backends.Strided(data, backends.Int32, []int{2}, []int{-1}))
	refused("needs 28 bytes")(backends.Strided(data, backends.Int32, []int{2, 3}, []int{4, 1}))
	refused("needs 4 bytes")(backends.Strided(nil, backends.Int32, nil, nil))
	refused("overflows")(backends.Strided(data, backends.Int32, []int{1 << 31, 1 << 31}, []int{0, 0}))
	refused("overflows")(backends.Strided(data, backends.Int32, []int{2}, []int{1 << 62}))
	refused("overflows")(backends.Strided(data, backends.Uint8, []int{2, 2}, []int{1 << 62, 1 << 62}))
	refused("overflows")(backends.Strided(data, backends.Uint8, slices.Repeat([]int{2}, 64), make([]int, 64)))
	refused("int32 and uint8")(backends.Join(backends.Slice([]int32{1}), backends.Slice(data)))
	huge := strided(t, data, []int{math.MaxInt/2 + 1}, []int{0})
	refused("overflows")(backends.Join(huge, huge))
}

func TestCountsBeyond32Bits(t *testing.T) {
	b := strided(t, []byte{7, 8, 9}, []int{1 << 40, 3}, []int{0, 1})
	require.Equal(t, 3<<40, b.Len())
	last := make([]byte, 4)
	b.Section(3<<40-5, 5).Load(last, 1)
	assert.Equal(t, []byte{9, 7, 8, 9}, last)
}

func TestRangesOutsideABufferPanic(t *testing.T) {
	data := make([]byte, 64)
	for _, b := range []backends.Buffer{backends.Slice(data[:8]), strided(t, data, []int{8}, []int{2})} {
		assert.Panics(t, func() { b.Section(4, 5) })
		assert.Panics(t, func() { b.Section(-1, 1) })
		assert.Panics(t, func() { b.Section(1, math.MaxInt) })
		assert.Panics(t, func() { b.Window(4, 5) })
		assert.Panics(t, func() { b.Load(make([]byte, 5), 4) })
		assert.Panics(t, func() { b.Store([]byte{1, 1, 1, 1, 1}, 4) })
	}
	assert.Equal(t, make([]byte, 64), data)
}

// A buffer that is taken for aliased costs a copy of itself, so the usual ways to cut a tensor must not be.
func TestViewsThatPartATensorAreNotAliased(t *testing.T) {
	memory := make([]byte, 4*6*10)
	shape, strides := []int{4, 6, 10}, []int{60, 10, 1}
	for axis := range shape {
		half := slices.Clone(shape)
		half[axis] /= 2
		view := func(first int) backends.Buffer {
			b, err := backends.Strided(memory[first*strides[axis]:], backends.Uint8, half, strides)
			require.NoError(t, err)
			return b
		}
		low, high := view(0), view(half[axis])
		assert.False(t, join(t, high, low).Aliased(), "axis %d", axis)
		assert.False(t, join(t, low.Section(60, 60), high, low.Section(0, 60)).Aliased(), "axis %d", axis)
		assert.True(t, join(t, low, view(half[axis]-1)).Aliased(), "axis %d", axis)
	}
	transposed, err := backends.Strided(memory, backends.Uint8, []int{5, 4, 3}, []int{2, 60, 20})
	require.NoError(t, err)
	assert.False(t, transposed.Aliased())
}
