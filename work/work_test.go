package work_test

import (
	"bytes"
	"context"
	"errors"
	"log"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/processgroup"
	"lccl/store"
	"lccl/work"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errBroken = errors.New("broken")

const brief = 10 * time.Millisecond

func alone(t *testing.T) *processgroup.Group {
	g, err := processgroup.New(t.Context(), store.NewMemory(), 0, 1, processgroup.Options{Timeout: time.Hour})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

// receive returns a rank's receive from itself, and what ends it: a message, or else an abort.
func receive(t *testing.T, g *processgroup.Group) (w *processgroup.Work, finish func(error)) {
	w, err := g.Start(processgroup.Recv(processgroup.Slice([]int8{0}), 0, 0))
	require.NoError(t, err)
	return w, func(failure error) {
		if failure != nil {
			g.Abort(failure.Error())
		} else {
			assert.NoError(t, g.Do(t.Context(), processgroup.Send(processgroup.Slice([]int8{1}), 0, 0)))
		}
		<-w.Done()
	}
}

func TestState(t *testing.T) {
	for failure, outcome := range map[error]error{nil: nil, errBroken: backends.ErrAborted} {
		w, finish := receive(t, alone(t))
		assert.False(t, w.IsCompleted())
		assert.False(t, w.IsSuccess())
		_, err := w.Result()
		assert.ErrorIs(t, err, work.ErrPending)

		finish(failure)
		assert.True(t, w.IsCompleted())
		assert.Equal(t, outcome == nil, w.IsSuccess())
		_, err = w.Result()
		for _, err := range []error{err, w.Err(), w.Wait(0), w.Wait(time.Hour), w.Synchronize()} {
			assert.ErrorIs(t, err, outcome)
		}
	}
}

func TestGivingUpCancelsNothing(t *testing.T) {
	w, finish := receive(t, alone(t))
	began := time.Now()
	for _, timeout := range []time.Duration{-1, 0, brief} {
		assert.ErrorIs(t, w.Wait(timeout), work.ErrPending)
	}
	assert.GreaterOrEqual(t, time.Since(began), brief)
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errBroken)
	_, err := w.Future().Get(ctx)
	assert.Equal(t, errBroken, err)

	finish(nil)
	for range 20 { // select picks at random
		_, err := w.Future().Get(ctx)
		require.NoError(t, err, "a known outcome comes before a cancellation")
	}
}

func TestFinishWakesEveryWaiter(t *testing.T) {
	w, finish := receive(t, alone(t))
	var waiters sync.WaitGroup
	for range 4 {
		waiters.Go(func() { assert.ErrorIs(t, w.Synchronize(), backends.ErrAborted) })
		waiters.Go(func() { assert.ErrorIs(t, w.Wait(time.Hour), backends.ErrAborted) })
		waiters.Go(func() { <-w.Future().Done() })
	}
	time.Sleep(brief)
	finish(errBroken)
	waiters.Wait()
}

func TestTimes(t *testing.T) {
	before := time.Now()
	w, finish := receive(t, alone(t))
	start, started := w.StartEvent().Time()
	deadline, hasDeadline := w.Deadline()
	require.True(t, started && hasDeadline)
	assert.WithinRange(t, start, before, time.Now())
	assert.Equal(t, time.Hour, deadline.Sub(start))
	_, ended := w.EndEvent().Time()
	_, hasDuration := w.Duration()
	assert.False(t, ended || hasDuration)

	before = time.Now()
	finish(nil)
	end, ended := w.EndEvent().Time()
	duration, hasDuration := w.Duration()
	require.True(t, ended && hasDuration)
	assert.WithinRange(t, end, before, time.Now())
	assert.Equal(t, end.Sub(start), duration)
}

func TestWorkThatNeverStartedHasNoDuration(t *testing.T) {
	g := alone(t)
	first, err := g.Start(processgroup.Barrier())
	require.NoError(t, err)
	entered := make(chan struct{})
	go first.Future().OnDone(func(processgroup.Result, error) { // which holds up the next
		close(entered)
		<-t.Context().Done()
	})
	<-entered
	w, err := g.Start(processgroup.Barrier())
	require.NoError(t, err)
	g.Abort("")
	_, hasDeadline := w.Deadline()
	_, ended := w.EndEvent().Time()
	_, hasDuration := w.Duration()
	assert.True(t, ended)
	assert.False(t, hasDuration || hasDeadline)
}

func TestCallbacksRunInOrderDespiteAPanic(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	w, finish := receive(t, alone(t))
	calls := make(chan int, 4)
	add := func(n int) { w.Future().OnDone(func(processgroup.Result, error) { calls <- n }) }
	add(1)
	w.Future().OnDone(func(processgroup.Result, error) { panic("on purpose") })
	w.Future().OnDone(func(processgroup.Result, error) { add(2) })
	add(3)

	assert.Empty(t, calls)
	finish(nil)
	assert.Equal(t, []int{1, 2, 3}, []int{<-calls, <-calls, <-calls})
	add(4)
	assert.Len(t, calls, 1)
	assert.Contains(t, logged.String(), "on purpose")
}

func TestACallbackThatRacesWithTheEndRunsOnce(t *testing.T) {
	g := alone(t)
	for range 500 {
		w, finish := receive(t, g)
		var racers sync.WaitGroup // which panics if a callback runs twice
		racers.Go(func() { finish(nil) })
		for range 3 {
			racers.Add(1)
			go w.Future().OnDone(func(processgroup.Result, error) { racers.Done() })
		}
		racers.Wait()
	}
}

func TestThen(t *testing.T) {
	for name, c := range map[string]struct {
		first  error
		middle func(int) (int, error)
		want   string
	}{
		"success":       {nil, func(n int) (int, error) { return 2 * n, nil }, "42"},
		"first fails":   {errBroken, func(int) (int, error) { panic("called") }, "lccl: group world, rank 0, recv: aborted: rank 0 aborted the group: broken"},
		"middle fails":  {nil, func(int) (int, error) { return 1, errBroken }, "broken"},
		"middle panics": {nil, func(int) (int, error) { panic("oops") }, "lccl: a future's callback panicked: oops"},
	} {
		w, finish := receive(t, alone(t))
		chain := func() *work.Future[string] {
			first := work.Then(w.Future(), func(processgroup.Result) (int, error) { return 21, nil })
			return work.Then(work.Then(first, c.middle), func(n int) (string, error) { return strconv.Itoa(n), nil })
		}
		early := chain()
		finish(c.first)
		for _, last := range []*work.Future[string]{early, chain()} {
			got, err := last.Get(t.Context())
			if err != nil {
				got += err.Error()
			}
			assert.Equal(t, c.want, got, name)
		}
	}
}
