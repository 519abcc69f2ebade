package processgroup

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/store"
)

func split(t *testing.T, g *Group, color, key int) *Group {
	t.Helper()
	child, err := g.Split(t.Context(), color, key, Options{})
	require.NoError(t, err)
	if child != nil {
		t.Cleanup(func() { assert.NoError(t, child.Close()) })
	}
	return child
}

// gatherAll returns each rank's value.
func gatherAll(t *testing.T, g *Group, value int) []int64 {
	values := make([]int64, g.Size())
	assert.NoError(t, g.Do(t.Context(), AllGather(Even(Slice(values)), Slice([]int64{int64(value)}))))
	return values
}

func TestSplitOrdersByKeyThenRank(t *testing.T) {
	colors, keys := []int{7, 0, 7, NoColor, 7, 0}, []int{5, 0, -3, 0, 5, 0}
	members := map[int][]int64{7: {2, 0, 4}, 0: {1, 5}}
	newWorld(t, 6).each(func(g *Group) {
		rank := g.Rank()
		for range 2 { // the same members again
			earlier := start(t, g, Barrier())
			child := split(t, g, colors[rank], keys[rank])
			assert.NoError(t, earlier.Err())
			if colors[rank] == NoColor {
				assert.Nil(t, child)
				continue
			}
			assert.Equal(t, members[colors[rank]], gatherAll(t, child, rank))
			assert.Equal(t, hang, child.Timeout())
		}
		assertUsable(t, g)
		assert.EqualValues(t, 5, g.Sequence())
	})
}

func TestNestedSplitsOutliveTheirParentsAndKnowGlobalRanks(t *testing.T) {
	w := meet(t, store.NewMemory(), 8, Options{GlobalRanks: []int{10, 11, 12, 13, 14, 15, 16, 17}})
	pairs := make(world, len(w))
	w.each(func(g *Group) {
		half := split(t, g, g.Rank()%2, -g.Rank())
		pairs[g.Rank()] = split(t, half, half.Rank()/2, 0)
		assert.NoError(t, half.Close())
	})
	w[0].Abort("")
	want := [][]int64{{2, 0}, {3, 1}, {2, 0}, {3, 1}, {6, 4}, {7, 5}, {6, 4}, {7, 5}}
	together(len(w), func(rank int) { assert.Equal(t, want[rank], gatherAll(t, pairs[rank], rank)) })
	assert.ErrorContains(t, pairs[7].Do(t.Context(), Barrier().WithTimeout(time.Millisecond)),
		"rank 1 of this group is global rank 15")
	assert.NoError(t, pairs[6].Err())
}

func TestSplitInACallback(t *testing.T) {
	newWorld(t, 2).each(func(g *Group) {
		child := make(chan *Group, 1)
		start(t, g, Barrier()).Future().OnDone(func(Result, error) { child <- split(t, g, 0, 0) })
		assertUsable(t, g)
		assertUsable(t, <-child)
	})
}

func TestBadSplits(t *testing.T) {
	w := newWorld(t, 2)
	_, err := w[0].Split(t.Context(), -2, 0, Options{})
	assert.ErrorIs(t, err, backends.ErrInvalid)
	w.each(func(g *Group) {
		_, err := g.Split(t.Context(), 0, 0, Options{GlobalRanks: make([]int, 3*g.Rank())})
		assertFault(t, err, backends.ErrMismatch, 1)
		assert.ErrorContains(t, err, "rank 1 gave 3 global ranks")
	})

	w = newWorld(t, 2)
	w.each(func(g *Group) {
		_, err := g.Split(t.Context(), 0, 0, Options{GlobalRanks: []int{0, 1 + g.Rank()}})
		assertFault(t, err, backends.ErrMismatch, 0, 1)
		assert.ErrorContains(t, err, "name different members")
	})

	w = newWorld(t, 2)
	lookalike := start(t, w[1], AllGather(Even(zeros(8)), zeros(4)))
	_, err = w[0].Split(t.Context(), 0, 0, Options{})
	assert.ErrorIs(t, err, backends.ErrMismatch)
	assert.ErrorContains(t, err, "split #1")
	assert.ErrorIs(t, lookalike.Synchronize(), backends.ErrMismatch)
}

// A stalling backend is the engine, but its splits wait for a rank that never comes.
type stalling struct {
	backends.Collectives
	entered chan struct{}
}

func (s stalling) SplitCommunicators(ctx context.Context, _ []backends.Split) ([]backends.Communicator, error) {
	close(s.entered)
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestAnAbortEndsASplitThatIsConnecting(t *testing.T) {
	backend := stalling{lccl.New(), make(chan struct{})}
	w := meet(t, store.NewMemory(), 2, Options{Backend: backend})
	go func() {
		<-backend.entered
		w[1].Abort("enough")
	}()
	w.each(func(g *Group) {
		assert.NoError(t, g.SetTimeout(time.Hour))
		_, err := g.Split(t.Context(), 0, 0, Options{})
		assertFault(t, err, backends.ErrAborted, 1)
	})
}
