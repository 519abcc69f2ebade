package quantize

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

var counts = []int{0, 1, Block - 1, Block, Block + 1, 9*Block + 77}

func forEachFormat(t *testing.T, test func(t *testing.T, f format, random *rand.Rand)) {
	for _, f := range formats {
		t.Run(f.dtype.String(), func(t *testing.T) { test(t, f, rand.New(rand.NewPCG(1, uint64(f.dtype)))) })
	}
}

// draw returns values of f in blocks of very different sizes, with zeros, NaNs and infinities among them.
func draw(f format, random *rand.Rand, count int) []float64 {
	sizes := []float64{1, 0, f.smallest(), 300 * f.smallest(), 1e-3, 1e3, f.largest()}
	values := make([]float64, count)
	var size float64
	for i := range values {
		if i%Block == 0 {
			size = sizes[random.IntN(len(sizes))]
		}
		values[i] = size * (2*random.Float64() - 1)
		if rare := []float64{0, size, -size, math.NaN(), math.Inf(1), math.Inf(-1)}; random.IntN(50) == 0 {
			values[i] = rare[random.IntN(len(rare))]
		}
	}
	return f.unpack(f.pack(values))
}

func encoded(f format, values []float64, residual []float32) []byte {
	dst := make([]byte, 1+Size(len(values)))[1:]
	Encode(dst, f.pack(values), f.dtype, residual)
	return dst
}

func summed(f format, count int, weights []float32, sources ...[]byte) []float64 {
	dst := make([]byte, 1+count*f.size())[1:]
	Sum(dst, f.dtype, sources, weights)
	return f.unpack(dst)
}

// decoded returns the float32s that source stands for.
func decoded(count int, source []byte) []float64 { return summed(formats[2], count, nil, source) }

func same(a, b float64) bool { return a == b || math.IsNaN(a) && math.IsNaN(b) }

func TestTheEncodingIsAsDocumented(t *testing.T) {
	values := []float64{0, -2, 1, 2.0 / 126, math.Inf(1), math.Inf(-1), math.NaN()}
	assert.Equal(t, []byte{0, 0, 0, 0x40, 0, 256 - 126, 63, 1, 127, 256 - 127, 128}, encoded(formats[2], values, nil))
	assert.Equal(t, []int{0, 5, 260, 265, 520}, []int{Size(0), Size(1), Size(256), Size(257), Size(512)})
}

func TestEveryElementIsWithinTheBound(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, random *rand.Rand) {
		for _, count := range append(counts, 60*Block) {
			values := draw(f, random, count)
			for i, got := range decoded(count, encoded(f, values, nil)) {
				if want := values[i]; want == 0 || !isFinite(want) {
					require.True(t, same(want, got), "element %d is %v, not %v", i, got, want)
				} else {
					require.InDelta(t, want, got, bound(values, i), "element %d", i)
				}
			}
		}
	})
}

func TestTheLargestMagnitudeIsExact(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, _ *rand.Rand) {
		for _, v := range []float64{f.smallest(), 1, 3, f.largest()} {
			values := slices.Repeat([]float64{v, -v, 0}, Block)
			assert.Equal(t, values, summed(f, len(values), nil, encoded(f, values, nil)))
		}
	})
}

func TestAFloat64BeyondFloat32IsInfinite(t *testing.T) {
	f := formats[3]
	got := summed(f, 3*Block, nil, encoded(f, slices.Repeat([]float64{1e300, -1e39, 2}, Block), nil))
	assert.Equal(t, slices.Repeat([]float64{math.Inf(1), math.Inf(-1), 2}, Block), got)
}

func TestSumAddsInOrderInFloat32AndRoundsOnce(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, random *rand.Rand) {
		for _, count := range counts {
			for _, weights := range [][]float32{nil, {0.5, 1.0 / 3, 1.0 / 6}} {
				sources, want := make([][]byte, 3), make([]float64, count)
				for s := range sources {
					sources[s] = encoded(f, draw(f, random, count), nil)
					for i, v := range decoded(count, sources[s]) {
						if weights != nil {
							v *= float64(weights[s])
						}
						want[i] = float64(float32(want[i] + float64(float32(v))))
					}
				}
				want = f.unpack(f.pack(want))
				for i, got := range summed(f, count, weights, sources...) {
					require.True(t, same(want[i], got), "element %d of %d is %v, not %v", i, count, got, want[i])
				}
			}
		}
	})
}

func TestEveryNaNHasAllItsBitsSet(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, _ *rand.Rand) {
		a := encoded(f, slices.Repeat([]float64{math.NaN(), math.Inf(1)}, Block-1), nil)
		b := encoded(f, slices.Repeat([]float64{1, math.Inf(-1)}, Block-1), nil)
		got := make([]byte, 2*(Block-1)*f.size())
		Sum(got, f.dtype, [][]byte{a, b}, nil)
		assert.Equal(t, bytes.Repeat([]byte{0xff}, len(got)), got)
	})
}

func TestRememberKeepsWhatWasLost(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, random *rand.Rand) {
		for _, count := range counts {
			values, residual := draw(f, random, count), make([]float32, count)
			for i, v := range draw(formats[2], random, count) {
				residual[i] = float32(v)
			}
			before := slices.Clone(residual)
			source := encoded(f, values, residual)
			Remember(residual, f.pack(values), f.dtype, source)
			for i, sent := range decoded(count, source) {
				meant := float32(values[i]) + before[i]
				if !isFinite(float64(meant)) {
					meant = float32(values[i])
				}
				if isFinite(values[i]) {
					require.Equal(t, meant-float32(sent), residual[i], "element %d", i)
					require.True(t, isFinite(sent), "a residual made element %d %v", i, sent)
				} else {
					require.Zero(t, residual[i])
				}
			}
		}
	})
}

func TestFeedbackDeliversWhatIsTooSmallForOneStep(t *testing.T) {
	const steps, small = 200, 0x1p-10
	forEachFormat(t, func(t *testing.T, f format, _ *rand.Rand) {
		values, residual := slices.Repeat([]float64{1, small}, Block), make([]float32, 2*Block)
		require.Zero(t, decoded(len(values), encoded(f, values, nil))[1])
		var total float64
		for range steps {
			source := encoded(f, values, residual)
			Remember(residual, f.pack(values), f.dtype, source)
			total += decoded(len(values), source)[1]
		}
		assert.InDelta(t, steps*small, total, bound(values, 1))
	})
}

func TestNothingAllocates(t *testing.T) {
	const count = 2*Block + 1
	for _, f := range formats {
		data, residual := make([]byte, count*f.size()), make([]float32, count)
		sources := [][]byte{make([]byte, Size(count))}
		assert.Zero(t, testing.AllocsPerRun(3, func() {
			Encode(sources[0], data, f.dtype, residual)
			Remember(residual, data, f.dtype, sources[0])
			Sum(data, f.dtype, sources, nil)
		}))
	}
}

func Benchmark(b *testing.B) {
	const count = 64 << 10
	for _, f := range formats {
		values, residual := make([]float64, count), make([]float32, count)
		for i := range values {
			values[i] = rand.NormFloat64()
		}
		data, source, sum := f.pack(values), encoded(f, values, nil), make([]byte, count*f.size())
		run := func(name string, call func(backends.DType)) {
			b.Run(name+"/"+f.dtype.String(), func(b *testing.B) {
				b.SetBytes(int64(len(data)))
				for b.Loop() {
					call(f.dtype)
				}
			})
		}
		run("Encode", func(d backends.DType) { Encode(source, data, d, nil) })
		run("Remember", func(d backends.DType) { Remember(residual, data, d, source) })
		run("Sum", func(d backends.DType) { Sum(sum, d, [][]byte{source, source}, nil) })
	}
}
