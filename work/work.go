package work

import (
	"math"
	"time"

	"lccl/internal/queue"
)

// ErrPending is what a [Work] answers while its operation is not done.
var ErrPending = queue.ErrPending

// A Work is an operation that yields a T.
type Work[T any] queue.Task

func (w *Work[T]) task() *queue.Task { return (*queue.Task)(w) }

// IsCompleted reports whether the operation has ended, well or not.
func (w *Work[T]) IsCompleted() bool {
	_, done, _ := w.task().Future().Peek()
	return done
}

// Done returns a channel that is closed when the operation has ended. It is its future's.
func (w *Work[T]) Done() <-chan struct{} { return w.Future().Done() }

// IsSuccess reports whether the operation has ended well.
func (w *Work[T]) IsSuccess() bool { return w.Err() == nil }

// Err returns the operation's error without waiting: [ErrPending] until it has ended.
func (w *Work[T]) Err() error { return w.Wait(0) }

// Result returns the operation's outcome without waiting: [ErrPending] until it has ended.
func (w *Work[T]) Result() (T, error) { return typed[T](w.task().Future().Result()) }

// Wait returns [Work.Err] once the operation has ended, or timeout has passed.
// Giving up cancels nothing.
func (w *Work[T]) Wait(timeout time.Duration) error { return w.task().Wait(timeout) }

// Synchronize returns the operation's error once it has ended, which its deadline ensures.
func (w *Work[T]) Synchronize() error { return w.Wait(math.MaxInt64) }

// Future returns the outcome as a future.
func (w *Work[T]) Future() *Future[T] { return (*Future[T])(w.task().Future()) }

// StartEvent is recorded when nothing is before the operation any more. One that fails earlier never starts.
func (w *Work[T]) StartEvent() *Event {
	start, _ := w.task().Events()
	return (*Event)(start)
}

// EndEvent is recorded when the operation ends.
func (w *Work[T]) EndEvent() *Event {
	_, end := w.task().Events()
	return (*Event)(end)
}

// Duration returns the time from the start event to the end event, or what a GPU has measured, if both are recorded.
func (w *Work[T]) Duration() (time.Duration, bool) { return w.task().Duration() }

// Deadline returns when the operation will time out, if it has started. For a
// message, whose time runs only while someone waits, that is the earliest that it can.
func (w *Work[T]) Deadline() (time.Time, bool) { return w.task().Deadline() }

// An Event is a moment in an operation's life.
type Event queue.Event

// Time returns when the event was recorded, if it has been.
func (e *Event) Time() (time.Time, bool) { return (*queue.Event)(e).Time() }
