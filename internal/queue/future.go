package queue

import (
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"lccl/internal/clock"
)

// An outcome is what a task in the background has for those who follow it.
type outcome struct {
	future               Future
	startEvent, endEvent Event
	measured             time.Duration // by a device; set before endEvent

	// callbacks are those of future and of all that are derived from it. They run in the order added, which
	// is the order that they would have if the operation were done already, so it depends on no race.
	callbacks []func()
	adding    sync.Mutex // guards callbacks, and the settling of those futures
}

// A Future is a task's outcome, or what a callback makes of that. Package work documents what is exported here.
type Future struct {
	task  *Task
	done  chan struct{}
	value any // value and err do not change once done is closed
	err   error
}

// An Event is a moment in a task's life.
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

// background lets the task outlive its caller.
func (t *Task) background() { t.future = Future{task: t, done: make(chan struct{})} }

func (t *Task) inBackground() bool { return t.future.done != nil }

// Future returns the task's outcome.
func (t *Task) Future() *Future { return &t.future }

// Events returns those of the task's becoming the oldest, and of its end.
func (t *Task) Events() (start, end *Event) { return &t.startEvent, &t.endEvent }

// Duration returns the time between the events, or what a device has measured, if both are recorded.
func (t *Task) Duration() (time.Duration, bool) {
	start, started := t.startEvent.Time()
	end, ended := t.endEvent.Time()
	switch {
	case !started || !ended:
		return 0, false
	case t.measured != 0:
		return t.measured, true
	}
	return end.Sub(start), true
}

// Deadline returns the earliest that the task can time out, if it has started.
func (t *Task) Deadline() (time.Time, bool) {
	start, started := t.startEvent.Time()
	if !started {
		return time.Time{}, false
	}
	return start.Add(t.timeout), true
}

// settle wakes the task's waiters. If it returns a function, that runs the callbacks.
func (t *Task) settle(value any, err error) (callbacks func()) {
	t.endEvent.record(0)
	if t.future.settle(value, err) {
		return t.runCallbacks
	}
	return nil
}

// settle makes the outcome known, and reports whether the task has callbacks to run.
func (f *Future) settle(value any, err error) bool {
	f.task.adding.Lock()
	defer f.task.adding.Unlock()
	f.value, f.err = value, err
	close(f.done)
	return len(f.task.callbacks) > 0
}

func (f *Future) known() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// OnDone adds a callback of the program's, which is then sure to learn of an error.
func (f *Future) OnDone(callback func(any, error)) {
	f.task.noteReported()
	f.add(false, callback)
}

// Forward adds the callback of a framework that completes a future of its own with the outcome.
// The program has then not yet learnt of an error, and callback does not count as the program's.
func (f *Future) Forward(callback func(any, error)) { f.add(true, callback) }

// Then returns the future of next applied to f's value.
func (f *Future) Then(next func(any) (any, error)) *Future {
	derived := &Future{task: f.task, done: make(chan struct{})}
	f.add(false, func(value any, err error) {
		var result any
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("lccl: a future's callback panicked: %v", p)
			}
			derived.settle(result, err) // any callbacks that it has are behind this one
		}()
		if err == nil {
			result, err = next(value)
		}
	})
	return derived
}

func (f *Future) add(forwards bool, callback func(any, error)) {
	t := f.task
	place := t.queue.reserve(forwards, t)
	run := func() {
		place.Enter()
		defer place.Leave()
		defer logPanic("lccl: a future's callback panicked")
		callback(f.value, f.err)
	}
	t.adding.Lock()
	known := f.known()
	if !known {
		t.callbacks = append(t.callbacks, run)
	}
	t.adding.Unlock()
	if known {
		run()
	} else {
		t.hurry()
	}
}

// logPanic keeps a callback's panic from ending a process that is not ours.
func logPanic(message string) {
	if p := recover(); p != nil {
		slog.Error(message, "panic", p, "stack", string(debug.Stack()))
	}
}

// runCallbacks also runs those that are added meanwhile to a derived future.
func (t *Task) runCallbacks() {
	finished := false
	defer func() {
		if !finished { // a callback has ended its goroutine, as testing's FailNow does
			go t.runCallbacks()
		}
	}()
	for callback := t.nextCallback(); callback != nil; callback = t.nextCallback() {
		callback()
	}
	finished = true
}

func (t *Task) nextCallback() (callback func()) {
	t.adding.Lock()
	defer t.adding.Unlock()
	if len(t.callbacks) > 0 {
		callback, t.callbacks[0] = t.callbacks[0], nil
		t.callbacks = t.callbacks[1:]
	}
	return callback
}
