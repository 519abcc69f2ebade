package work_test

import (
	"bytes"
	"context"
	"errors"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/work"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errBroken = errors.New("broken")

const brief = 10 * time.Millisecond

func finish(p work.Promise[int], value int, err error) {
	if callbacks := p.Finish(value, err); callbacks != nil {
		callbacks()
	}
}

func TestState(t *testing.T) {
	for _, outcome := range []error{nil, errBroken} {
		w, p := work.New[int](time.Hour, nil)
		p.Start(0)
		assert.False(t, w.IsCompleted())
		assert.False(t, w.IsSuccess())
		_, err := w.Result()
		assert.ErrorIs(t, err, work.ErrPending)

		assert.Nil(t, p.Finish(7, outcome), "there are no callbacks")
		assert.True(t, w.IsCompleted())
		assert.Equal(t, outcome == nil, w.IsSuccess())
		value, err := w.Result()
		assert.Equal(t, 7, value)
		for _, err := range []error{err, w.Err(), w.Wait(0), w.Wait(time.Hour), w.Synchronize()} {
			assert.Equal(t, outcome, err)
		}
	}
}

func TestGivingUpCancelsNothing(t *testing.T) {
	w, p := work.New[int](time.Hour, nil)
	began := time.Now()
	for _, timeout := range []time.Duration{-1, 0, brief} {
		assert.ErrorIs(t, w.Wait(timeout), work.ErrPending)
	}
	assert.GreaterOrEqual(t, time.Since(began), brief)
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errBroken)
	_, err := w.Future().Get(ctx)
	assert.Equal(t, errBroken, err)

	finish(p, 7, nil)
	for range 20 { // select picks at random
		value, err := w.Future().Get(ctx)
		require.NoError(t, err, "a known outcome comes before a cancellation")
		assert.Equal(t, 7, value)
	}
}

func TestFinishWakesEveryWaiter(t *testing.T) {
	w, p := work.New[int](time.Hour, nil)
	var waiters sync.WaitGroup
	for range 4 {
		waiters.Go(func() { assert.Equal(t, errBroken, w.Synchronize()) })
		waiters.Go(func() { assert.Equal(t, errBroken, w.Wait(time.Hour)) })
		waiters.Go(func() { <-w.Future().Done() })
	}
	time.Sleep(brief)
	finish(p, 0, errBroken)
	waiters.Wait()
}

// A runner finishes its work when it is helped for the second time.
type runner struct {
	work.Runner
	promise work.Promise[int]
	offers  []time.Duration
	hurried int
}

func (r *runner) Hurry() { r.hurried++ }

func (r *runner) Help(patience time.Duration) {
	if r.offers = append(r.offers, patience); len(r.offers) == 2 {
		finish(r.promise, 7, nil)
	}
}

func TestAWaiterHelpsAndOthersHurry(t *testing.T) {
	w, _ := work.New[int](time.Hour, nil)
	r := runner{Runner: work.RunnerOf(w)}
	w, r.promise = work.New[int](time.Hour, &r)
	assert.ErrorIs(t, w.Wait(0), work.ErrPending)
	w.IsCompleted()
	w.Future().Done()
	w.Future().OnDone(func(int, error) {})
	assert.Equal(t, 4, r.hurried)
	assert.ErrorIs(t, w.Wait(brief), work.ErrPending)
	assert.NoError(t, w.Wait(time.Minute))
	assert.NoError(t, w.Wait(time.Hour))
	assert.Equal(t, []time.Duration{brief, time.Minute}, r.offers)
}

func TestTimes(t *testing.T) {
	w, p := work.New[int](time.Hour, nil)
	_, started := w.StartEvent().Time()
	_, hasDeadline := w.Deadline()
	assert.False(t, started || hasDeadline)

	before := time.Now()
	p.Start(time.Minute)
	start, started := w.StartEvent().Time()
	deadline, hasDeadline := w.Deadline()
	require.True(t, started && hasDeadline)
	assert.WithinRange(t, start.Add(time.Minute), before, time.Now())
	assert.Equal(t, time.Hour, deadline.Sub(start))
	_, ended := w.EndEvent().Time()
	_, hasDuration := w.Duration()
	assert.False(t, ended || hasDuration)

	before = time.Now()
	finish(p, 0, nil)
	end, ended := w.EndEvent().Time()
	duration, hasDuration := w.Duration()
	require.True(t, ended && hasDuration)
	assert.WithinRange(t, end, before, time.Now())
	assert.Equal(t, end.Sub(start), duration)
}

func TestWorkThatNeverStartedHasNoDuration(t *testing.T) {
	w, p := work.New[int](time.Hour, nil)
	finish(p, 0, errBroken)
	_, ended := w.EndEvent().Time()
	_, hasDuration := w.Duration()
	assert.True(t, ended)
	assert.False(t, hasDuration)
}

func TestCallbacksRunInOrderDespiteAPanic(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	w, p := work.New[int](time.Hour, nil)
	var calls []int
	add := func(n int) { w.Future().OnDone(func(value int, _ error) { calls = append(calls, value+n) }) }
	add(1)
	w.Future().OnDone(func(int, error) { panic("on purpose") })
	w.Future().OnDone(func(int, error) { add(2) })
	add(3)

	callbacks := p.Finish(10, nil)
	assert.Empty(t, calls)
	callbacks()
	add(4)
	assert.Equal(t, []int{11, 12, 13, 14}, calls)
	assert.Contains(t, logged.String(), "on purpose")
}

func TestACallbackThatRacesWithTheEndRunsOnce(t *testing.T) {
	for range 500 {
		w, p := work.New[int](time.Hour, nil)
		var calls atomic.Int32
		var racers sync.WaitGroup
		racers.Go(func() { finish(p, 1, nil) })
		for range 3 {
			racers.Go(func() { w.Future().OnDone(func(value int, _ error) { calls.Add(int32(value)) }) })
		}
		racers.Wait()
		require.EqualValues(t, 3, calls.Load())
	}
}

func TestThen(t *testing.T) {
	for name, c := range map[string]struct {
		first  error
		middle func(int) (int, error)
		want   string
	}{
		"success":       {nil, func(n int) (int, error) { return 2 * n, nil }, "42"},
		"first fails":   {errBroken, func(int) (int, error) { panic("called") }, "broken"},
		"middle fails":  {nil, func(int) (int, error) { return 1, errBroken }, "broken"},
		"middle panics": {nil, func(int) (int, error) { panic("oops") }, "lccl: a future's callback panicked: oops"},
	} {
		w, p := work.New[int](time.Hour, nil)
		chain := func() *work.Future[string] {
			return work.Then(work.Then(w.Future(), c.middle), func(n int) (string, error) { return strconv.Itoa(n), nil })
		}
		early := chain()
		finish(p, 21, c.first)
		for _, last := range []*work.Future[string]{early, chain()} {
			got, err := last.Get(t.Context())
			if err != nil {
				got += err.Error()
			}
			assert.Equal(t, c.want, got, name)
		}
	}
}
