package processgroup

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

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
