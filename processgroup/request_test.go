package processgroup

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

// chunked is more int64s than the engine moves in two rounds.
const chunked = 6001

func TestEveryForm(t *testing.T) {
	for _, size := range []int{1, 2, 3, 5} {
		newWorld(t, size).each(func(g *Group) {
			for i, f := range forms {
				for _, n := range []int{0, 1, 9, chunked} {
					s := share{rank: g.Rank(), size: size, n: n, root: (i + n) % size, salt: int64(i)}
					assert.NoError(t, g.Do(t.Context(), f.request(&s)), f.name)
					s.check(t, f.name)
				}
			}
		})
	}
}

func TestAnyOverlap(t *testing.T) {
	const size = 3
	newWorld(t, size).each(func(g *Group) {
		for _, n := range []int{8, chunked} {
			memory := make([]int64, 3*size*n)
			for i, f := range forms {
				for _, shift := range []int{0, 1, -1, n, -n, g.Rank() * n, -g.Rank() * n} {
					s := share{rank: g.Rank(), size: size, n: n, root: i % size, salt: int64(i)}
					s.inputs, s.outputs = memory[size*n:], memory[size*n+shift:]
					assert.NoError(t, g.Do(t.Context(), f.request(&s)), f.name)
					s.check(t, f.name)
				}
			}
		}
	})
}

func TestAnOverlappingInputIsReadWhenItsTurnComes(t *testing.T) {
	w := newWorld(t, 2)
	data := [][]int64{{1, 2, 0}, {10, 20, 0}}
	var works []*Work
	for rank, g := range w {
		first, shifted := Slice(data[rank][:2]), Slice(data[rank][1:])
		works = append(works, start(t, g, AllReduce(first, Sum)), start(t, g, AllReduceInto(shifted, first, Sum)))
	}
	for _, w := range works {
		require.NoError(t, w.Synchronize())
	}
	assert.Equal(t, [][]int64{{11, 22, 44}, {11, 22, 44}}, data)
}

func TestRandomPrograms(t *testing.T) {
	for seed := range uint64(12) {
		size := int(seed%6 + 1)
		newWorld(t, size).each(func(g *Group) {
			// Each rank chooses for itself how to issue the same program.
			program, own := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, uint64(g.Rank()+1)))
			var unchecked []func()
			for step := range 60 {
				f := forms[program.IntN(len(forms))]
				s := share{rank: g.Rank(), size: size, n: program.IntN(1 << program.IntN(14)), root: program.IntN(size)}
				s.salt = int64(step)
				if own.IntN(3) == 0 {
					assert.NoError(t, g.Do(t.Context(), f.request(&s)), "seed %d", seed)
					s.check(t, f.name)
					continue
				}
				w := start(t, g, f.request(&s))
				unchecked = append(unchecked, func() {
					assert.NoError(t, w.Synchronize(), "seed %d", seed)
					result, _ := w.Result()
					assert.EqualValues(t, step+1, result.Seq, "seed %d", seed)
					s.check(t, f.name)
				})
				switch own.IntN(4) {
				case 0:
					unchecked[own.IntN(len(unchecked))]()
				case 1:
					w.Future().OnDone(func(Result, error) { runtime.Gosched() })
				}
			}
			for _, check := range slices.Backward(unchecked) {
				check()
			}
			assert.EqualValues(t, 60, g.Sequence())
		})
	}
}

func TestPremulSum(t *testing.T) {
	newWorld(t, 3).each(func(g *Group) {
		data := []float64{1, float64(g.Rank())}
		assert.NoError(t, g.Do(t.Context(), AllReduce(Slice(data), PremulSum).WithFactor(float64(g.Rank())+0.5)))
		assert.Equal(t, []float64{0.5 + 1.5 + 2.5, 1.5 + 2*2.5}, data)
	})
}

func TestSparseAllReduce(t *testing.T) {
	rows := [][]int64{{7, 2, 7}, {}, {2, 0}}
	values := [][]int64{{1, 2, 3, 4, 5, 6}, {}, {10, 20, 30, 40}}
	newWorld(t, 3).each(func(g *Group) {
		r := SparseAllReduce(rows[g.Rank()], Slice(values[g.Rank()]), 8, 2)
		for _, w := range []*Work{start(t, g, r), start(t, g, r)} {
			result, err := w.Future().Get(t.Context())
			assert.NoError(t, err)
			assert.Equal(t, []int64{0, 2, 7}, result.Rows)
			sum := make([]int64, result.Values.Len())
			_, err = binary.Decode(result.Values.Window(0, result.Values.Size()), binary.NativeEndian, sum)
			assert.NoError(t, err)
			assert.Equal(t, []int64{30, 40, 13, 24, 6, 8}, sum)
		}
		assert.ErrorIs(t, g.Do(t.Context(), r), backends.ErrInvalid, "Do would lose the sum")
	})
}

func TestMessagesMatchByTagAndKeepTheirOrder(t *testing.T) {
	w := newWorld(t, 3)
	tags := []int{math.MaxInt, -1, math.MaxInt, math.MaxInt32}
	var sends []*Work
	for i, tag := range tags {
		sends = append(sends, start(t, w[2], Send(Slice(slices.Repeat([]int64{int64(i)}, 3*chunked)), 0, tag)))
	}
	for _, i := range []int{3, 0, 2, 1} {
		got := make([]int64, 3*chunked)
		result, err := start(t, w[0], Recv(Slice(got), AnySource, tags[i])).Future().Get(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 2, result.Source)
		assert.Equal(t, []int64{int64(i)}, slices.Compact(got))
	}
	for _, send := range sends {
		assert.NoError(t, send.Synchronize())
	}
	assert.Zero(t, w[0].Sequence(), "messages are not numbered")
}

func TestOperationsProgressWithNobodyWaiting(t *testing.T) {
	const n = 100_000
	newWorld(t, 3).each(func(g *Group) {
		s := share{rank: g.Rank(), size: 3, n: n}
		next, previous := (g.Rank()+1)%3, (g.Rank()+2)%3
		for _, w := range []*Work{
			start(t, g, Send(s.mine(), next, 0)),
			start(t, g, AllReduceInto(s.out(s.sum(n)), s.mine(), Sum)),
			start(t, g, Recv(s.out(s.of(previous, n)), previous, 0)),
		} {
			assert.NoError(t, completion(w))
			_, timed := w.Duration()
			assert.True(t, timed)
		}
		s.check(t, "ring")
	})
}

func TestSlowOperationsMoveToTheBackground(t *testing.T) {
	w := newWorld(t, 2)
	barrier, receive := Barrier(), Recv(zeros(1), 1, 0)
	var works []*Work
	for _, r := range []*Request{&barrier, &barrier, &receive} {
		task, err := w[0].issue(new(*r), true, nil)
		require.NoError(t, err)
		work := (*Work)(task)
		assert.False(t, work.IsCompleted())
		works = append(works, work)
	}
	_, started := works[1].StartEvent().Time()
	assert.False(t, started, "it is queued")
	for _, r := range []Request{Send(zeros(1), 0, 0), barrier, barrier} {
		require.NoError(t, w[1].Do(t.Context(), r))
	}
	for _, work := range works {
		assert.NoError(t, completion(work))
	}
	w.assertUsable(t)
}

func TestSynchronousAllReduceAllocatesNothing(t *testing.T) {
	const runs = 200
	for _, n := range []int{1, 1 << 10, 1 << 17} {
		newWorld(t, 2).each(func(g *Group) {
			data := make([]float32, n)
			reduce := func() {
				if err := g.Do(t.Context(), AllReduce(Slice(data), Sum)); err != nil {
					t.Error(err)
				}
			}
			if g.Rank() == 0 { // it counts the other rank's allocations too
				assert.Zero(t, testing.AllocsPerRun(runs, reduce), "%d elements", n)
				return
			}
			for range runs + 1 {
				reduce()
			}
		})
	}
}

func TestBadRequestsAreRefusedAndHarmNothing(t *testing.T) {
	floats := Slice(make([]float32, 2))
	expanded, err := backends.Strided(make([]byte, 8), backends.Int64, []int{2}, []int{0})
	require.NoError(t, err)
	of := func(buffers ...Buffer) []Buffer { return buffers }
	w := newWorld(t, 2)
	for _, c := range []struct {
		request Request
		cause   string
	}{
		{Request{}, "the request is empty"},
		{Barrier().WithTimeout(-time.Second), "the timeout is negative"},
		{Broadcast(zeros(1), 2), "invalid root rank 2"},
		{Reduce(zeros(1), zeros(1), Sum, -1), "invalid root rank -1"},
		{Gather(Even(zeros(2)), zeros(1), 2), "invalid root rank 2"},
		{Scatter(zeros(1), Even(zeros(2)), AnySource), "invalid root rank -1"},
		{Send(zeros(1), AnySource, 0), "invalid peer rank -1"},
		{Recv(zeros(1), -2, 0), "invalid peer rank -2"},
		{Send(Buffer{}, 1, 0), "no input"},
		{Recv(Buffer{}, 1, 0), "no output"},
		{Gather(Parts{}, zeros(1), 0), "no output"},
		{Scatter(zeros(1), Parts{}, 0), "no input"},
		{AllGather(List(), zeros(1)), "no output"},
		{AllReduceInto(floats, zeros(2), Sum), "the input is int64, the output float32"},
		{AllGather(List(zeros(2), floats), zeros(2)), "mixed dtypes: int64 and float32"},
		{AllReduce(floats, BAnd), "cannot use BAND with float32"},
		{AllReduce(Slice([]complex64{1}), Max), "cannot use MAX with complex64"},
		{AllReduce(floats, 0), "reduce op(0)"},
		{ReduceScatter(zeros(1), Even(zeros(2)), 200), "reduce op(200)"},
		{AllReduce(floats, PremulSum), "takes a factor"},
		{AllReduce(floats, Sum).WithFactor(2), "takes a factor"},
		{AllReduce(expanded, Sum), "expanded view"},
		{Broadcast(expanded, 1), "expanded view"},
		{AllReduceInto(zeros(3), zeros(2), Sum), "the input has 2 elements for rank 0, but the output has room for 3"},
		{AllGather(Even(zeros(4)), zeros(1)), "room for 2"},
		{AllGather(Even(zeros(3)), zeros(1)), "3 elements do not divide equally among 2 ranks"},
		{AllGather(List(zeros(1)), zeros(1)), "the output has 1 parts, but the group has 2 ranks"},
		{ReduceScatter(zeros(1), Uneven(zeros(2)), Sum), "the input has 0 parts"},
		{AllToAll(Even(zeros(2)), Uneven(zeros(2), 1, 2)), "the splits [1 2] do not add up to the input's 2 elements"},
		{AllToAll(Uneven(zeros(2), 3, -1), Even(zeros(2))), "the splits [3 -1] do not add up"},
		{AllToAll(Uneven(zeros(2), math.MaxInt, math.MaxInt), Even(zeros(2))), "do not add up"},
		{AllToAll(Uneven(zeros(2), 2, 0), Even(zeros(2))), "room for 2"},
		{SparseAllReduce([]int64{4}, zeros(2), 4, 2), "row 4 is outside"},
		{SparseAllReduce([]int64{-1}, zeros(2), 4, 2), "row -1 is outside"},
		{SparseAllReduce([]int64{0}, zeros(3), 4, 2), "3 values are not 1 rows of 2"},
		{SparseAllReduce(nil, zeros(0), 4, -1), "cannot be 4 by -1"},
		{AllReduceCoalesced(nil, nil, Sum), "not 0 and 0"},
		{AllReduceCoalesced(of(zeros(1)), of(zeros(1), zeros(1)), Sum), "not 1 and 2"},
		{AllReduceCoalesced(of(zeros(1), zeros(2)), of(zeros(2), zeros(1)), Sum), "input 0 has 2 elements"},
		{AllReduceCoalesced(of(zeros(2), floats), of(zeros(2), floats), Sum), "mixed dtypes"},
		{AllGatherCoalesced(of(zeros(3)), of(zeros(1))), "does not fit an output of 3"},
		{ReduceScatterCoalesced(of(zeros(1)), of(zeros(3)), Sum), "input 0 has 3 elements"},
		{AllGatherCoalescedList(of(zeros(1), zeros(2)), of(zeros(1))), "output 1 has 2 elements"},
		{AllGatherCoalescedList(of(zeros(1)), of(zeros(1), zeros(1))), "1 outputs cannot hold 2 inputs"},
		{AllGatherCoalescedList(of(zeros(2)), of(zeros(2))), "room for 1"},
	} {
		work, err := w[0].Start(c.request)
		assert.Nil(t, work, c.cause)
		assert.ErrorIs(t, err, backends.ErrInvalid, c.cause)
		assert.ErrorContains(t, err, "lccl: group world, rank 0, ")
		assert.ErrorContains(t, err, c.cause)
		assert.ErrorIs(t, w[0].Do(t.Context(), c.request), backends.ErrInvalid, c.cause)
	}
	assert.ErrorIs(t, w[0].SetTimeout(0), backends.ErrInvalid)
	assert.Zero(t, w[0].Sequence())
	w.assertUsable(t)
}
