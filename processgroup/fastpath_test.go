package processgroup

import (
	"cmp"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
	"lccl/internal/queue"
)

// A smallCall is an all-reduce whose output starts shift bytes after its input.
type smallCall struct {
	dtype       backends.DType
	op          backends.ReduceOp
	size, shift int
}

func anySmallCall(rng *rand.Rand) smallCall {
	size := 4 * []int{1, 2, 3, 52, 53, 256, 512, 513}[rng.IntN(8)] // around a header's body, and the fast path's limit
	return smallCall{
		dtype: []backends.DType{backends.Uint8, backends.Int32}[rng.IntN(2)],
		op:    []backends.ReduceOp{Sum, Max}[rng.IntN(2)],
		size:  size, shift: []int{0, 4, -4, size - 4, size, -size}[rng.IntN(6)],
	}
}

// element returns rank's ith. They are small, so that sums fit in a byte.
func element(round, rank, i int) uint32 { return uint32(round*7+rank*13+i) % 61 }

func (c smallCall) encode(value func(i int) uint32) (b []byte) {
	for i := 0; len(b) < c.size; i++ {
		if c.dtype == backends.Uint8 {
			b = append(b, byte(value(i)))
		} else {
			b = binary.NativeEndian.AppendUint32(b, value(i))
		}
	}
	return b
}

func (c smallCall) result(round, ranks int) []byte {
	return c.encode(func(i int) (all uint32) {
		for rank := range ranks {
			if c.op == Sum {
				all += element(round, rank, i)
			} else {
				all = max(all, element(round, rank, i))
			}
		}
		return all
	})
}

func allReduceBytes(g *Group, out, in []byte, dtype backends.DType, op backends.ReduceOp) error {
	output, outErr := backends.Bytes(out, dtype)
	input, inErr := backends.Bytes(in, dtype)
	return cmp.Or(outErr, inErr, g.Do(context.Background(), AllReduceInto(output, input, op)))
}

// The shortcut remembers the last calls, so each is repeated, changed, or followed by another kind.
func TestSmallAllReducesOfChangingShape(t *testing.T) {
	for ranks := 1; ranks <= 3; ranks++ {
		newWorld(t, ranks).each(func(g *Group) {
			rng := rand.New(rand.NewPCG(1, 2))
			c := anySmallCall(rng)
			for round := range 1500 {
				switch rng.IntN(8) {
				case 0, 1:
					c = anySmallCall(rng)
				case 2:
					assert.NoError(t, g.Do(t.Context(), Barrier()))
				}
				memory := make([]byte, 3*c.size)
				in, out := memory[c.size:][:c.size], memory[c.size+c.shift:][:c.size]
				copy(in, c.encode(func(i int) uint32 { return element(round, g.Rank(), i) }))
				want := slices.Clone(memory)
				copy(want[c.size+c.shift:], c.result(round, ranks))
				err := allReduceBytes(g, out, in, c.dtype, c.op)
				if !assert.NoError(t, err) || !assert.Equal(t, want, memory, "round %d of %d ranks: %+v", round, ranks, c) {
					g.Abort("the test failed")
					return
				}
			}
		})
	}
}

func TestTheFastPathTakesNothingInvalid(t *testing.T) {
	in, out := make([]byte, 8), make([]byte, 8)
	assert.True(t, queue.IsPlainAllReduce(out, in, backends.Float32, Sum))
	assert.False(t, queue.IsPlainAllReduce(out[:6], in[:6], backends.Float32, Sum), "part of an element")
	assert.False(t, queue.IsPlainAllReduce(out, in, 200, Sum), "an unknown dtype")
	newWorld(t, 2).each(func(g *Group) {
		for name, err := range map[string]error{
			"unequal lengths": allReduceBytes(g, out[:4], in, backends.Float32, Sum),
			"an unknown op":   allReduceBytes(g, out, in, backends.Float32, 200),
			"no factor":       allReduceBytes(g, out, in, backends.Float32, PremulSum),
			"bits of floats":  allReduceBytes(g, out, in, backends.Float32, backends.BAnd),
		} {
			assert.ErrorContains(t, err, "all_reduce", name)
		}
		assert.NoError(t, allReduceBytes(g, nil, nil, backends.Float32, Sum))
		assertUsable(t, g)
	})
}

func TestARepeatedSmallAllReduceIsStillCompared(t *testing.T) {
	newWorld(t, 2).each(func(g *Group) {
		in, out := []byte{1, 2, 3, 4}, make([]byte, 4)
		for range 100 {
			assert.NoError(t, allReduceBytes(g, out, in, backends.Uint8, Sum))
		}
		clear(out)
		assert.ErrorIs(t, allReduceBytes(g, out, in, backends.Uint8, []backends.ReduceOp{Sum, Max}[g.Rank()]), backends.ErrMismatch)
		assert.Equal(t, make([]byte, 4), out)
	})
}
