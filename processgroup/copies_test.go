package processgroup

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
)

// sliding returns two rows of memory, the second starting one element after the first.
func sliding(memory []int64) Buffer {
	b, _ := backends.Strided(Slice(memory).Flat(), backends.Int64, []int{2, len(memory) - 1}, []int{1, 1})
	return b
}

func multiples(n int, of int64) []int64 {
	values := make([]int64, n)
	for i := range values {
		values[i] = int64(i+1) * of
	}
	return values
}

func TestOutputsThatShareMemoryGetTheRightResult(t *testing.T) {
	cases := []struct {
		name    string
		request func(data []int64, rank int) Request
		want    int64 // for data that are multiples of rank+1
	}{
		{"all_reduce", func(data []int64, _ int) Request { return AllReduce(sliding(data), Sum) }, 3},
		{"broadcast", func(data []int64, _ int) Request { return Broadcast(sliding(data), 1) }, 2},
		{"listed twice", func(data []int64, _ int) Request {
			tensors := []Buffer{Slice(data), zeros(1000), Slice(data), Slice(data[1:])}
			return AllReduceCoalesced(tensors, tensors, Sum)
		}, 3},
		{"reduce_scatter", func(data []int64, _ int) Request {
			in := Slice(slices.Repeat(data, 2))
			return ReduceScatterCoalesced([]Buffer{Slice(data), Slice(data)}, []Buffer{in, in}, Sum)
		}, 3},
		{"all_gather of equal parts", func(data []int64, _ int) Request {
			return AllGather(List(Slice(data), Slice(data)), Slice(multiples(len(data), 5)))
		}, 5},
		{"message", func(data []int64, rank int) Request {
			return []Request{Recv(sliding(data), 1, 0), Send(sliding(data), 0, 0)}[rank]
		}, 2},
	}
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		newWorld(2).each(func(g *Group) {
			for _, n := range []int{3, 2500, large} {
				for _, c := range cases {
					data := multiples(n, int64(g.Rank()+1))
					assert.NoError(t, g.Do(t.Context(), c.request(data, g.Rank())), c.name)
					assert.True(t, slices.Equal(data, multiples(n, c.want)), "%s of %d", c.name, n)
				}
			}
		})
	})
}

func TestOutputsThatShareMemoryAndDifferAreRefused(t *testing.T) {
	newWorld(t, 2).each(func(g *Group) {
		for _, n := range []int{4, large} {
			out, rank := make([]int64, n), g.Rank()
			distinct := func(n int) Buffer { return Slice(multiples(n, int64(rank+1))) }
			for _, r := range []Request{
				AllGather(List(Slice(out), Slice(out)), distinct(n)),
				AllGather(Even(sliding(out)), distinct(n-1)),
				AllToAll(List(Slice(out[1:]), Slice(out[:n-1])), Even(distinct(2*n-2))),
				AllReduceInto(sliding(out), distinct(2*n-2), Sum),
				Scatter(sliding(out), Even(distinct(4*n-4)), 0),
			} {
				err := g.Do(t.Context(), r)
				assert.ErrorIs(t, err, backends.ErrInvalid)
				assert.ErrorContains(t, err, "outputs share memory")
			}
		}
		assertUsable(t, g)

		out := zeros(1)
		start(t, g, AllGather(List(out, out), Slice([]int64{int64(g.Rank())})))
		assert.ErrorContains(t, g.Close(), "outputs share memory")
	})
}

func TestSparseShapesAreCompared(t *testing.T) {
	newWorld(t, 2).each(func(g *Group) {
		r := SparseAllReduce([]int64{1}, zeros(1), 12, 1).WithShape([][]int{{2, 6}, {6, 2}}[g.Rank()]...)
		assert.ErrorIs(t, start(t, g, r).Synchronize(), backends.ErrMismatch)
	})
}
