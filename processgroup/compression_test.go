package processgroup

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// overHosts runs body with groups whose ranks are placed in several ways. hosts has each rank's host.
func overHosts(t *testing.T, body func(t *testing.T, w world, hosts []int)) {
	for _, hosts := range [][]int{{0, 1}, {0, 1, 2}, {0, 1, 0}, {0, 0, 1, 2, 2}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			s, w, errs := store.NewMemory(), make(world, len(hosts)), make([]error, len(hosts))
			together(len(w), func(rank int) {
				env := map[string]string{"LCCL_HOST_ID": fmt.Sprint("host", hosts[rank]), "LCCL_SOCKET_IFNAME": "lo"}
				options := Options{Timeout: hang, Getenv: func(name string) string { return env[name] }}
				w[rank], errs[rank] = New(t.Context(), s, rank, len(w), options)
			})
			require.NoError(t, errors.Join(errs...))
			defer w.close(t)
			body(t, w, hosts)
		})
	}
}

// unevenFloats returns a row for each rank. Each block of 256 has a size of its own.
func unevenFloats(ranks, count int) [][]float32 {
	random, rows := rand.New(rand.NewPCG(1, uint64(count))), make([][]float32, ranks)
	for rank := range rows {
		for i := range count {
			rows[rank] = append(rows[rank], float32(math.Ldexp(random.NormFloat64(), i/256%5*4)))
		}
	}
	return rows
}

// sumAndBound returns the exact reduction of rows, and the bound that docs/compression.md gives for each element.
func sumAndBound(rows [][]float32, hosts []int, op ReduceOp) (sum, bound []float64) {
	count, divisor := len(rows[0]), 1.0
	if op == Avg {
		divisor = float64(len(rows))
	}
	sum, bound = make([]float64, count), make([]float64, count)
	partials := make([][]float64, slices.Max(hosts)+1)
	for host := range partials {
		partials[host] = make([]float64, count)
	}
	for rank, row := range rows {
		for i, v := range row {
			partials[hosts[rank]][i] += float64(v) / divisor
			sum[i] += float64(v) / divisor
		}
	}
	if len(partials) > 2 {
		partials = append(partials, sum)
	}
	for start := 0; start < count; start += 256 {
		var scales float64
		end := min(start+256, count)
		for _, partial := range partials {
			var largest float64
			for _, v := range partial[start:end] {
				if !math.IsNaN(v) && !math.IsInf(v, 0) {
					largest = max(largest, math.Abs(v))
				}
			}
			scales += largest
		}
		for i := start; i < end; i++ {
			bound[i] = scales / 250
		}
	}
	return sum, bound
}

// reduceInt8 returns the result of a compressed all-reduce, having checked that every rank has the same bits.
func (w world) reduceInt8(t *testing.T, rows, residuals [][]float32, op ReduceOp) []float32 {
	results := make([]Buffer, len(w))
	first := slices.Clone(rows[0])
	w.each(func(g *Group) {
		rank := g.Rank()
		r := AllReduce(Slice(first), op)
		if results[rank] = Slice(first); rank > 0 {
			results[rank] = Slice(make([]float32, len(first)))
			r = AllReduceInto(results[rank], Slice(rows[rank]), op)
		}
		if residuals != nil {
			r = r.WithResidual(residuals[rank])
		}
		assert.NoError(t, g.Do(t.Context(), r.WithCompression(CompressInt8)))
	})
	for rank, result := range results {
		require.True(t, slices.Equal(results[0].Flat(), result.Flat()), "rank %d differs from rank 0", rank)
	}
	return first
}

func TestCompressionKeepsItsBoundAndItsBits(t *testing.T) {
	overHosts(t, func(t *testing.T, w world, hosts []int) {
		nan, infinity := float32(math.NaN()), float32(math.Inf(1))
		for i, count := range []int{0, 1, 257, 5000, 300_001} {
			rows, op := unevenFloats(len(w), count), []ReduceOp{Sum, Avg}[i%2]
			if count > 256 {
				copy(rows[0][1:], []float32{nan, infinity, 1, infinity})
				copy(rows[1][1:], []float32{1, 1, -infinity, -infinity})
			}
			want, bound := sumAndBound(rows, hosts, op)
			got := w.reduceInt8(t, rows, nil, op)
			var worst float64
			for i, v := range got {
				if v := float64(v); v != want[i] && (!math.IsNaN(v) || !math.IsNaN(want[i])) {
					worst = max(worst, math.Abs(v-want[i])/bound[i])
				}
			}
			assert.True(t, worst <= 1, "%v of %d elements is off by %v of the bound", op, count, worst)
			assert.True(t, worst > 0.1 || count < 256, "%d elements were not compressed", count)
			assert.True(t, slices.Equal(Slice(got).Flat(), Slice(w.reduceInt8(t, rows, nil, op)).Flat()), "a second run differs")
		}
	})
}

func TestFeedbackKeepsTheErrorOfManyStepsToThatOfOne(t *testing.T) {
	const count, steps = 3000, 40
	overHosts(t, func(t *testing.T, w world, hosts []int) {
		rows := unevenFloats(len(w), count)
		for _, op := range []ReduceOp{Sum, Avg} {
			want, bound := sumAndBound(rows, hosts, op)
			worstAfterAll := func(residuals [][]float32) (worst float64) {
				lost := make([]float64, count)
				for range steps {
					for i, v := range w.reduceInt8(t, rows, residuals, op) {
						lost[i] += want[i] - float64(v)
					}
				}
				for i := range lost {
					worst = max(worst, math.Abs(lost[i])/bound[i])
				}
				return worst
			}
			residuals := make([][]float32, len(w))
			for rank := range residuals {
				residuals[rank] = make([]float32, count)
			}
			assert.Greater(t, worstAfterAll(nil), steps/4.0)
			assert.Less(t, worstAfterAll(residuals), 1.05, "a residual makes a block's scale a little larger")
		}
	})
}

func TestRanksThatDifferInCompressionAreAMismatch(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(size int) world) {
		newWorld(2).each(func(g *Group) {
			data, residual := []float32{1000, 1}, []float32{0.5, 0.5}
			r := AllReduce(Slice(data), Sum)
			if g.Rank() == 1 {
				r = r.WithCompression(CompressInt8).WithResidual(residual)
			}
			err := g.Do(t.Context(), r)
			assert.ErrorIs(t, err, backends.ErrMismatch)
			assert.ErrorContains(t, err, "int8")
			assert.Equal(t, []float32{1000, 1, 0.5, 0.5}, append(data, residual...), "nothing may be written")
		})
	})
}

func TestBadCompressionIsRefused(t *testing.T) {
	memory, residual := make([]float32, 6), make([]float32, 2)
	in, out := Slice(memory[:2]), Slice(memory[4:])
	float8s, err := backends.Bytes(make([]byte, 2), backends.Float8E5M2)
	require.NoError(t, err)
	compressed := func(r Request) Request { return r.WithCompression(CompressInt8) }
	sum := compressed(AllReduceInto(out, in, Sum))
	w := newWorld(t, 1)
	for _, c := range []struct {
		request Request
		cause   string
	}{
		{AllReduce(in, Sum).WithCompression(2), "unknown compression(2)"},
		{compressed(Barrier()), "only all_reduce can be compressed"},
		{compressed(Send(in, 0, 0)), "only all_reduce can be compressed"},
		{compressed(Reduce(out, in, Sum, 0)), "only all_reduce can be compressed"},
		{compressed(AllReduce(zeros(2), Sum)), "cannot compress int64"},
		{compressed(AllReduce(float8s, Sum)), "cannot compress float8_e5m2"},
		{compressed(AllReduce(Slice([]complex64{1}), Sum)), "cannot compress complex64"},
		{compressed(AllReduce(in, Max)), "cannot compress with MAX"},
		{compressed(AllReduce(in, PremulSum).WithFactor(2)), "cannot compress with PREMUL_SUM"},
		{AllReduce(in, Sum).WithResidual(residual), "only a compressed all_reduce takes a residual"},
		{sum.WithResidual(residual[:1]), "the residual has 1 elements, but the input has 2"},
		{sum.WithResidual(residual[:0]), "the residual has 0 elements"},
		{sum.WithResidual(memory[1:3]), "the residual overlaps"},
		{sum.WithResidual(memory[3:5]), "the residual overlaps"},
	} {
		err := w[0].Do(t.Context(), c.request)
		assert.ErrorIs(t, err, backends.ErrInvalid, c.cause)
		assert.ErrorContains(t, err, c.cause)
	}
	assert.NoError(t, w[0].Do(t.Context(), sum.WithResidual(memory[2:4])))

	onDevice, err := backends.DeviceMemory(1<<20, 2, backends.Float32)
	require.NoError(t, err)
	err = w[0].Do(t.Context(), compressed(AllReduce(onDevice, Sum)).OnStream(0, 0))
	assert.ErrorIs(t, err, backends.ErrUnsupported)
	assert.ErrorContains(t, err, "on a GPU cannot be compressed")
	w.assertUsable(t)
}
