// Package work follows an operation that runs in the background: its state,
// outcome, times and callbacks.
package work

import (
	"cmp"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"lccl/internal/clock"
)

// ErrPending is what a [Work] answers while its operation is not done.
var ErrPending = errors.New("lccl: the operation is not done yet")

// A Work is an operation that yields a T. Its methods may be called from any goroutine.
type Work[T any] struct {
	future     Future[T]
	chain      chain
	start, end Event
	timeout    time.Duration
	measured   time.Duration // set before the end event
}

// A Promise is the side of a Work that runs the operation.
type Promise[T any] struct{ work *Work[T] }

// New returns an operation that has timeout to finish once it has started. Runner may be nil.
func New[T any](timeout time.Duration, runner Runner) (*Work[T], Promise[T]) {
	w := &Work[T]{timeout: timeout}
	if w.chain.runner = runner; runner == nil {
		w.chain.runner = noRunner{}
	}
	w.future.done, w.future.chain = make(chan struct{}), &w.chain
	return w, Promise[T]{w}
}

// RunnerOf returns the runner that w was made with.
func RunnerOf[T any](w *Work[T]) Runner { return w.chain.runner }

// Start records the start event, as of elapsed ago.
func (p Promise[T]) Start(elapsed time.Duration) { p.work.start.record(elapsed) }

// Measure gives the operation a duration of its own, such as a device has timed. It comes before Finish.
func (p Promise[T]) Measure(duration time.Duration) { p.work.measured = duration }

// Finish records the end event and the outcome, and wakes the waiters. It is
// called once. If it returns a function, the caller must call that to run the callbacks.
func (p Promise[T]) Finish(value T, err error) (callbacks func()) {
	p.work.end.record(0)
	if p.work.future.settle(value, err) {
		return p.work.chain.run
	}
	return nil
}

// IsCompleted reports whether the operation has ended, well or not.
func (w *Work[T]) IsCompleted() bool {
	if !w.future.known() {
		w.chain.runner.Hurry()
	}
	return w.future.known()
}

// Done returns a channel that is closed when the operation has ended. It is its future's.
func (w *Work[T]) Done() <-chan struct{} { return w.future.Done() }

// IsSuccess reports whether the operation has ended well.
func (w *Work[T]) IsSuccess() bool { return w.Err() == nil }

// Err returns the operation's error without waiting: [ErrPending] until it has ended.
func (w *Work[T]) Err() error {
	_, err := w.Result()
	return err
}

// Result returns the operation's outcome without waiting: [ErrPending] until it has ended.
func (w *Work[T]) Result() (T, error) {
	if !w.IsCompleted() {
		var zero T
		return zero, ErrPending
	}
	return w.future.outcome()
}

// Value returns the operation's value if it has ended well. Unlike Result, it reports no error to the program.
func (w *Work[T]) Value() (value T, ok bool) {
	if !w.IsCompleted() || w.future.err != nil {
		return value, false
	}
	return w.future.value, true
}

// Wait returns [Work.Err] once the operation has ended, or timeout has passed.
// Giving up cancels nothing.
func (w *Work[T]) Wait(timeout time.Duration) error {
	if timeout <= 0 || w.future.known() {
		return w.Err()
	}
	runner, began := w.chain.runner, clock.Now()
	runner.BeginWait()
	defer runner.EndWait()
	if runner.Help(timeout); w.future.known() {
		return w.Err()
	}
	timer := time.NewTimer(timeout - clock.Now().Sub(began))
	defer timer.Stop()
	select {
	case <-w.future.done:
	case <-timer.C:
	}
	return w.Err()
}

// Synchronize returns the operation's error once it has ended, which its deadline ensures.
func (w *Work[T]) Synchronize() error { return w.Wait(math.MaxInt64) }

// Future returns the outcome as a future.
func (w *Work[T]) Future() *Future[T] { return &w.future }

// StartEvent is recorded when the operation leaves its queue. One that fails there never starts.
func (w *Work[T]) StartEvent() *Event { return &w.start }

// EndEvent is recorded when the operation ends.
func (w *Work[T]) EndEvent() *Event { return &w.end }

// Duration returns the time from the start event to the end event, or what [Promise.Measure]
// was given, if both are recorded.
func (w *Work[T]) Duration() (time.Duration, bool) {
	start, started := w.start.Time()
	end, ended := w.end.Time()
	if !started || !ended {
		return 0, false
	}
	return cmp.Or(w.measured, end.Sub(start)), true
}

// Deadline returns when the operation will time out, if it has started. For a
// message, whose time runs only while someone waits, that is the earliest that it can.
func (w *Work[T]) Deadline() (time.Time, bool) {
	start, started := w.start.Time()
	if !started {
		return time.Time{}, false
	}
	return start.Add(w.timeout), true
}

// An Event is a moment in an operation's life.
type Event struct{ at atomic.Int64 }

func (e *Event) record(ago time.Duration) { e.at.Store(int64(clock.Now()) - int64(ago)) }

// Time returns when the event was recorded, if it has been.
func (e *Event) Time() (time.Time, bool) {
	at := clock.Instant(e.at.Load())
	if at == 0 {
		return time.Time{}, false
	}
	return at.Time(), true
}
