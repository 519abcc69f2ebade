package processgroup

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/queue"
	"lccl/internal/trace"
	"lccl/store"
)

// In these tests rank 0 issues its collectives while rank 1 has issued nothing, so none of them can end.

func startAll(t *testing.T, g *Group, requests ...Request) (works []*Work) {
	for _, r := range requests {
		works = append(works, start(t, g, r))
	}
	return works
}

func sums(n int) (requests []Request) {
	for range n {
		requests = append(requests, AllReduce(zeros(1), Sum))
	}
	return requests
}

func holdsOf(g *Group) []int { return g.comm.(*eager).holds() }

func TestWhatStartsEarly(t *testing.T) {
	m := make([]int64, 8)
	at := func(from, to int) Buffer { return Slice(m[from:to]) }
	first := AllReduceInto(at(2, 4), at(0, 2), Sum)
	residuals := make([]float32, 4)
	compressed := func(at int) Request {
		return AllReduce(Slice(make([]float32, 2)), Sum).WithCompression(CompressInt8).WithResidual(residuals[at:][:2])
	}
	for name, tc := range map[string]struct {
		first, second Request
		early         bool
	}{
		"an adjoining slice":     {first, AllReduce(at(4, 6), Sum), true},
		"the same input":         {first, AllReduceInto(at(4, 6), at(0, 2), Sum), true},
		"a root's broadcast":     {first, Broadcast(at(0, 2), 0), true},
		"a list around it":       {AllReduce(at(2, 4), Sum), AllGather(List(at(4, 6), at(0, 2)), at(6, 8)), true},
		"another residual":       {compressed(0), compressed(2), true},
		"a read of its output":   {first, AllReduceInto(at(6, 8), at(3, 5), Sum), false},
		"a write of its output":  {first, AllReduceInto(at(3, 5), at(6, 8), Sum), false},
		"a write of its input":   {first, AllReduceInto(at(0, 1), at(6, 7), Sum), false},
		"the same residual":      {compressed(0), compressed(1), false},
		"a copy of the input":    {first, AllReduceInto(at(4, 6), at(5, 7), Sum), false},
		"a copy of the output":   {first, AllGather(List(at(4, 5), at(4, 5)), at(6, 7)), false},
		"a barrier":              {first, Barrier(), false},
		"what the backend won't": {first, AllToAll(Even(at(4, 6)), Even(at(6, 8))), false},
		"behind such a one":      {AllToAll(Even(at(0, 2)), Even(at(2, 4))), AllReduce(at(4, 6), Sum), false},
	} {
		t.Run(name, func(t *testing.T) {
			g := newEagerWorld(t, 2)[0]
			startAll(t, g, tc.first, tc.second, AllReduce(zeros(1), Sum))
			assert.Len(t, holdsOf(g), map[bool]int{false: 1, true: 3}[tc.early])
			g.Abort("")
		})
	}
}

func TestTheCollectivesUnderWayAreBounded(t *testing.T) {
	w := newEagerWorld(t, 2)
	startAll(t, w[0], sums(2*queue.MaxUnderWay)...)
	assert.Len(t, holdsOf(w[0]), queue.MaxUnderWay)
	startAll(t, w[1], sums(2*queue.MaxUnderWay)...)
}

func TestACallbackHoldsLaterCollectivesAndKeepsItsTensor(t *testing.T) {
	w := newEagerWorld(t, 2)
	own, other, entered, proceed := []int64{1}, []int64{1}, make(chan struct{}), make(chan struct{})
	start(t, w[0], AllReduce(Slice(own), Sum)).Future().OnDone(func(Result, error) {
		close(entered)
		<-proceed
		own[0] *= 10
	})
	later := startAll(t, w[0], AllReduce(Slice(other), Sum), AllReduce(Slice(own), Sum))
	assert.Equal(t, []int{0, 1}, holdsOf(w[0]))
	for range 3 {
		start(t, w[1], AllReduce(Slice([]int64{2}), Sum))
	}
	<-entered
	assert.Equal(t, []int{1}, holdsOf(w[0]))
	close(proceed)
	require.NoError(t, later[1].Synchronize())
	assert.Equal(t, []int64{32, 3}, slices.Concat(own, other))
	assert.Empty(t, w[0].comm.(*eager).rewinds)
}

func TestNothingStartsPastACallbackWhoseTensorsAreNotKnown(t *testing.T) {
	for name, follow := range map[string]func(*Group, *queue.Task){
		"a framework's, of a broadcast": func(_ *Group, w *queue.Task) { w.Future().Forward(func(any, error) {}) },
		"one of a released work":        func(g *Group, w *queue.Task) { g.queue.Reserve(w, nil) },
	} {
		g := newEagerWorld(t, 2)[0]
		follow(g, (*queue.Task)(start(t, g, Broadcast(zeros(1), 1))))
		startAll(t, g, sums(1)...)
		assert.Len(t, holdsOf(g), 1, name)
		g.Abort("")
	}
}

func TestTheFirstCollectiveOfACallbackRewinds(t *testing.T) {
	w := newEagerWorld(t, 2)
	issue := func(g *Group, first *Work) []*Work {
		first.Future().OnDone(func(Result, error) { start(t, g, AllReduce(zeros(2), Sum)) })
		return startAll(t, g, sums(2)...)
	}
	later := issue(w[0], start(t, w[0], AllReduce(zeros(1), Sum)))
	resume := (*queue.Task)(later[0]).Pause()
	assert.Equal(t, []int{0, 2, 1}, holdsOf(w[0]))

	first := start(t, w[1], AllReduce(zeros(1), Sum))
	require.NoError(t, first.Synchronize())
	issue(w[1], first) // here the callback runs at once
	require.Eventually(t, func() bool { return dumpOf(t, w[0]).Operations[0].State == trace.Done }, hang, time.Millisecond)
	for _, o := range dumpOf(t, w[0]).Operations[1:3] {
		assert.Equal(t, trace.Queued, o.State)
		assert.Zero(t, o.Seq)
	}
	resume()
	for i, work := range later {
		require.NoError(t, work.Synchronize())
		result, _ := work.Result()
		assert.EqualValues(t, 3+i, result.Seq)
	}
	assert.Equal(t, []uint64{1}, w[0].comm.(*eager).rewinds)

	startAll(t, w[0], sums(2)...)[1].Future().OnDone(func(Result, error) {})
	startAll(t, w[0], sums(1)...)
	assert.Equal(t, []int{0, 0}, holdsOf(w[0]), "nothing starts past a place any more")
	startAll(t, w[1], sums(3)...)
}

func TestACallbacksCollectiveThatMeetsTheProgramsIsAMismatchAcrossHosts(t *testing.T) {
	for _, inCallback := range []int{0, 3} {
		onTwoHosts(t).each(func(g *Group) {
			first, sum := start(t, g, Barrier()), []int64{1}
			assert.NoError(t, first.Synchronize())
			var err error
			if issue := func(Result, error) { err = g.Do(t.Context(), AllReduce(Slice(sum), Sum)) }; g.Rank() == inCallback {
				first.Future().OnDone(issue)
			} else {
				issue(Result{}, nil)
			}
			assert.ErrorIs(t, err, backends.ErrMismatch)
			assert.ErrorContains(t, err, fmt.Sprintf("rank %d has issued collective #2 from a callback", inCallback))
			assert.Equal(t, []int64{1}, sum)
		})
	}
}

// Every rank holds its second collective, and all have one shape. But the ranks of one host go on to issue that from
// their callback, so the one that they hold is their third.
func TestHeldCollectivesOfDifferentMeaningDoNotEnd(t *testing.T) {
	for _, tc := range []struct{ ranks, n int }{{2, 1}, {2, 1 << 14}, {4, 1}, {4, 1 << 14}} {
		t.Run(fmt.Sprint(tc), func(t *testing.T) {
			t.Parallel()
			s, n := store.NewMemory(), tc.n
			w := onHosts(t, tc.ranks, 2, func(int) store.Store { return s })
			var issued sync.WaitGroup
			issued.Add(len(w))
			w.each(func(g *Group) {
				place := g.queue.Reserve() // so that nothing ends before all is issued
				sum, inCallback, outcome := slices.Repeat([]int64{1}, n), g.Rank()%2 == 0, make(chan error, 1)
				start(t, g, AllReduce(zeros(1), Sum)).Future().OnDone(func(Result, error) {
					if inCallback {
						outcome <- g.Do(t.Context(), AllReduce(Slice(sum), Sum))
					}
				})
				var second *Work
				if !inCallback {
					second = start(t, g, AllReduce(Slice(sum), Sum))
				}
				third := start(t, g, AllReduce(Slice(slices.Repeat([]int64{100}, n)), Sum))
				issued.Done()
				issued.Wait()
				place.Enter()
				place.Leave()
				if !inCallback {
					outcome <- second.Synchronize()
				}
				assert.ErrorIs(t, <-outcome, backends.ErrMismatch, "rank %d has %d", g.Rank(), sum[0])
				assert.ErrorIs(t, third.Synchronize(), backends.ErrMismatch)
				assert.Equal(t, slices.Repeat([]int64{1}, n), sum, "nothing is written")
			})
		})
	}
}

func TestARankThatIsLateForTheRewindIsWaitedFor(t *testing.T) {
	onTwoHosts(t).each(func(g *Group) {
		delay := func(rank int) {
			if g.Rank() == rank {
				time.Sleep(5 * brief)
			}
		}
		delay(1) // so that the others listen
		first := start(t, g, Barrier())
		delay(2) // and then tell
		first.Future().OnDone(func(Result, error) { assertUsable(t, g) })
		assertUsable(t, g)
	})
}

func TestAFailureEndsAllThatAreUnderWayInOrder(t *testing.T) {
	overAll(t, func(t *testing.T, newWorld func(int) world) {
		w := newWorld(2)
		works := startAll(t, w[0], sums(2)...)
		works[1].Future().OnDone(func(Result, error) { <-t.Context().Done() })
		works = append(works, startAll(t, w[0], sums(2)...)...)
		w[1].Abort("")
		for _, work := range works {
			assertFault(t, completion(work), backends.ErrAborted, 1)
		}
		if comm, ok := w[0].comm.(*eager); ok {
			assert.Empty(t, comm.holds())
			assert.True(t, slices.IsSortedFunc(works, func(a, b *Work) int {
				first, _ := a.EndEvent().Time()
				second, _ := b.EndEvent().Time()
				return first.Compare(second)
			}))
		}
	})
}

func TestATimeoutRunsFromWhenACollectiveIsTheOldest(t *testing.T) {
	w := newEagerWorld(t, 2)
	works := startAll(t, w[0], AllReduce(zeros(1), Sum), AllReduce(zeros(1), Sum).WithTimeout(brief))
	require.ErrorContains(t, works[1].Wait(2*brief), "not done yet")
	_, running := works[1].Deadline()
	assert.False(t, running)
	startAll(t, w[1], sums(1)...)
	require.NoError(t, works[0].Synchronize())
	assertFault(t, works[1].Synchronize(), backends.ErrTimeout, 1)
}
