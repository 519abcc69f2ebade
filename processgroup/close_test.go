package processgroup

import (
	"bytes"
	"context"
	"log"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/queue"
	"lccl/work"
)

// large is too many elements for a message to be sent before its receive has started.
const large = 1 << 17

func filled(n int, value int64) []int64 { return slices.Repeat([]int64{value}, n) }

// closing calls Close in the background, and returns once it has begun.
func closing(g *Group) <-chan error {
	closed, begun := make(chan error, 1), make(chan struct{})
	go func() { closed <- g.close(context.Background(), sync.OnceFunc(func() { close(begun) })) }()
	<-begun
	return closed
}

type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBook) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func captureLog(t *testing.T) *logBook {
	book := new(logBook)
	log.SetOutput(book)
	t.Cleanup(func() { log.SetOutput(os.Stderr) })
	return book
}

func TestCloseFinishesWorkForALatePeerAndSaysWhomItWaitsFor(t *testing.T) {
	book, w := captureLog(t), newWorld(t, 2)
	sum, again, reply := filled(large, 1), []int64{10}, make([]int64, large)
	start(t, w[0], AllReduce(Slice(sum), Sum)).Future().OnDone(func(Result, error) {
		start(t, w[0], AllReduce(Slice(again), Sum))
	})
	start(t, w[0], Send(Slice(filled(large, 7)), 1, 0))
	start(t, w[0], Recv(Slice(reply), 1, 0))
	closed := closing(w[0])
	_, err := w[0].Start(Barrier())
	assert.ErrorIs(t, err, backends.ErrClosed, "only a callback may add to the work")
	require.Eventually(t, func() bool { return book.String() != "" }, hang, time.Millisecond)
	assert.Contains(t, book.String(), "rank 0 cannot leave yet: all_reduce is waiting for rank 1")

	got := make([]int64, large)
	for _, r := range []Request{
		Send(Slice(filled(large, 8)), 0, 0), AllReduce(Slice(filled(large, 2)), Sum),
		AllReduce(Slice([]int64{20}), Sum), Recv(Slice(got), 0, 0),
	} {
		require.NoError(t, w[1].Do(t.Context(), r))
	}
	require.NoError(t, <-closed)
	assert.True(t, slices.Equal(sum, filled(large, 3)) && slices.Equal(got, filled(large, 7)) && slices.Equal(reply, filled(large, 8)))
	assert.Equal(t, []int64{30}, again)
	assertFault(t, w[1].Do(t.Context(), Barrier()), backends.ErrPeerLost, 0)
}

func TestCloseCancelsOnlyReceivesThatNothingHasMatched(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		w := newWorld(2)
		got := make([]int64, large)
		matched, unmatched := start(t, w[0], Recv(Slice(got), 1, 0)), start(t, w[0], Recv(zeros(1), AnySource, 1))
		// The sender offers its message, and is then too busy to go on with it.
		send := Send(Slice(filled(large, 7)), 0, 0).op
		send.DType = backends.Int64
		sending, err := w[1].comm.Start(&send)
		require.NoError(t, err)
		// If the receiver keeps up with it, a single step sends the whole message.
		sent := false
		require.Eventually(t, func() bool {
			if sent, err = sending.Advance(0); sent || err != nil {
				return true
			}
			resume := (*queue.Task)(matched).Pause()
			if resume != nil {
				resume()
			}
			return resume == nil
		}, hang, 20*time.Millisecond)
		require.NoError(t, err)

		closed := closing(w[0])
		time.Sleep(queue.CloseGrace + 2*queue.Slice)
		for !sent {
			sent, err = sending.Advance(queue.Slice)
		}
		require.NoError(t, err)
		require.NoError(t, <-closed)
		assert.NoError(t, matched.Err())
		assert.True(t, slices.Equal(got, filled(large, 7)))
		assert.ErrorIs(t, unmatched.Err(), backends.ErrClosed)
	})
}

func TestRanksThatAreAllLeavingDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		for _, collective := range []bool{false, true} {
			w := newWorld(3)
			w.each(func(g *Group) {
				assert.NoError(t, g.SetTimeout(time.Hour))
				if collective && g.Rank() == 0 {
					start(t, g, Barrier())
				} else {
					start(t, g, Send(zeros(large), (g.Rank()+1)%3, 0))
				}
				err := g.Close()
				assert.ErrorIs(t, err, backends.ErrPeerLost)
				assert.ErrorContains(t, err, "is destroying the group too")
			})
		}
	})
}

func TestCloseWaitsNoLongerThanTheTimeout(t *testing.T) {
	for _, r := range []Request{Barrier(), Send(zeros(large), 1, 0)} {
		w := newWorld(t, 2)
		require.NoError(t, w[0].SetTimeout(brief))
		start(t, w[0], r)
		assertFault(t, w[0].Close(), backends.ErrTimeout, 1)
	}
}

func TestShutdownEndsWithItsContextAndSaysWhatWasDropped(t *testing.T) {
	w := newWorld(t, 2)
	start(t, w[0], Barrier())
	start(t, w[0], Barrier())
	ctx, cancel := context.WithTimeout(t.Context(), brief)
	defer cancel()
	err := w[0].Shutdown(ctx)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "it was dropped")
	assert.ErrorContains(t, err, "for 1 more")
}

func TestExitIsPromptAndLogsWhatItDrops(t *testing.T) {
	book, w := captureLog(t), newWorld(t, 2)
	require.NoError(t, w[0].SetTimeout(time.Hour))
	start(t, w[0], AllReduce(zeros(1), Sum))
	w[0].Exit(func() {})
	assert.Contains(t, book.String(), "all_reduce #1: closed: it was dropped, as the process is exiting")
}

func TestCloseReportsOnlyFailuresThatTheProgramHasNotSeen(t *testing.T) {
	for name, c := range map[string]struct {
		look func(*Group, *Work)
		seen bool
	}{
		"nothing":      {look: func(*Group, *Work) {}},
		"IsCompleted":  {look: func(_ *Group, w *Work) { w.IsCompleted() }},
		"Forward":      {look: func(_ *Group, w *Work) { (*queue.Task)(w).Future().Forward(func(any, error) {}) }},
		"Then":         {look: func(_ *Group, w *Work) { work.Then(w.Future(), func(Result) (int, error) { return 0, nil }) }},
		"Wait":         {func(_ *Group, w *Work) { _ = w.Synchronize() }, true},
		"OnDone":       {func(_ *Group, w *Work) { w.Future().OnDone(func(Result, error) {}) }, true},
		"Get":          {func(_ *Group, w *Work) { _, _ = w.Future().Get(t.Context()) }, true},
		"a later call": {func(g *Group, _ *Work) { _ = g.Do(t.Context(), Barrier()) }, true},
		"Err":          {func(g *Group, _ *Work) { _ = g.Err() }, true},
		"Abort":        {func(g *Group, _ *Work) { g.Abort("") }, true},
	} {
		newWorld(t, 2).each(func(g *Group) {
			failing := start(t, g, AllReduce(zeros(1+g.Rank()), Sum))
			<-failing.Done()
			c.look(g, failing)
			if err := g.Close(); c.seen {
				assert.NoError(t, err, name)
			} else {
				assert.ErrorIs(t, err, backends.ErrMismatch, name)
			}
			_, err := g.Start(Barrier())
			assert.Error(t, err)
		})
	}
}

func TestAMessagesTimeoutRunsOnlyWhileSomeoneWaits(t *testing.T) {
	t.Parallel()
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		w := newWorld(2)
		require.NoError(t, w[0].SetTimeout(4*brief))
		got := []int64{0}
		standing, neverSent := start(t, w[0], Recv(Slice(got), 1, 0)), start(t, w[0], Recv(zeros(1), 1, 1))
		start(t, w[0], Send(zeros(large), 1, 0)).Future().OnDone(func(Result, error) {})
		time.Sleep(6 * brief)
		assert.False(t, standing.IsCompleted() || neverSent.IsCompleted())
		require.NoError(t, w[1].Do(t.Context(), Send(Slice([]int64{7}), 0, 0)))
		require.Eventually(t, standing.IsCompleted, hang, time.Millisecond)
		assert.Equal(t, []int64{7}, got)
		assertFault(t, neverSent.Synchronize(), backends.ErrTimeout, 1)
	})
}

func TestAReceiveThatNoOneWaitsForOutlivesItsPeer(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		w := newWorld(3)
		standing := start(t, w[0], Recv(zeros(1), 2, 0))
		require.NoError(t, w[2].Close())
		require.Eventually(t, standing.IsCompleted, hang, time.Millisecond)
		require.NoError(t, w[0].Do(t.Context(), Send(zeros(1), 1, 0)))
		require.NoError(t, w[1].Do(t.Context(), Recv(zeros(1), 0, 0)))
		require.NoError(t, w[0].Close())
		assertFault(t, standing.Err(), backends.ErrPeerLost, 2)
	})
}
