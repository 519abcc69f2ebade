package queue

import (
	"errors"
	"log/slog"

	"lccl/backends"
	"lccl/internal/queue/aliasing"
	"lccl/internal/recorder"
)

// Refusal returns why the queue accepts no more operations, or nil.
func (q *Queue) Refusal() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.refusal
}

// OnFailure has callback run once, in the first call of Fail, or here if that is over.
func (q *Queue) OnFailure(callback func(error)) {
	q.mu.Lock()
	cause := q.refusal
	if cause == nil {
		q.onFailure = append(q.onFailure, callback)
	}
	q.mu.Unlock()
	if cause != nil {
		q.tell(callback, cause)
	}
}

func (q *Queue) tell(callback func(error), cause error) {
	defer logPanic("lccl: a failure's callback panicked")
	callback(q.Describe("check", 0, cause))
}

// Abort fails every unfinished and later operation, on every rank.
func (q *Queue) Abort(reason string) {
	if reason != "" {
		reason = ": " + reason
	}
	_ = q.Told(q.Fail(backends.Faultf(backends.ErrAborted, []int{q.rank}, "rank %d aborted the group%s", q.rank, reason)))
}

// Fail ends the group, and returns the first cause, which may not be this one.
func (q *Queue) Fail(cause error) error {
	q.comm.Abort(cause)
	cause = q.comm.Err()
	q.mu.Lock()
	first := q.refusal == nil
	if first {
		q.refusal = cause
	}
	queued, onFailure, devices := q.order.takeQueued(), q.onFailure, q.devices
	q.onFailure = nil
	q.order.call()
	q.noteProgress()
	q.mu.Unlock()

	if fault, ok := errors.AsType[*backends.Fault](cause); first && ok && q.parent == nil && errors.Is(cause, backends.ErrDied) {
		q.config.Died(fault.Ranks)
	}
	if !errors.Is(cause, backends.ErrClosed) {
		q.dumped.Do(q.dumpFailure) // every caller waits for it, as any may go on to exit
	}
	if first {
		if q.parent != nil {
			_ = q.parent.Fail(cause)
		}
		for _, d := range devices {
			_ = d.Fail(cause)
		}
	}
	for _, callback := range onFailure {
		q.tell(callback, cause)
	}

	// The queue may be held up by a callback, so it is emptied here.
	var callbacks []func()
	for _, t := range queued {
		if run := t.finish(cause); run != nil {
			callbacks = append(callbacks, run)
		}
	}
	if callbacks != nil {
		go func() { // owned by the user's code, which may block for as long as it likes
			for _, run := range callbacks {
				run()
			}
		}()
	}
	return cause
}

// conclude records the task's end, fails the group with its error, and returns that in the program's form.
func (t *Task) conclude(err error) error {
	t.terms.end()
	t.record(func(r *recorder.Recorder, e *recorder.Entry) { r.End(e, err) }) // before the failure dumps it
	if err == nil {
		return nil
	}
	if t.harmless = t.isHarmless(err); !t.harmless {
		err = t.queue.Fail(err)
	}
	if t.terms.Monitored {
		err = monitoredTimeout(err, t.queue.rank, t.timeout)
	}
	return t.queue.Describe(t.name(), t.op.Seq, err)
}

// isHarmless reports whether the group can go on after t has ended with err.
func (t *Task) isHarmless(err error) bool {
	switch {
	case errors.Is(err, aliasing.ErrConflict):
		return true
	case !t.isWait:
		return false
	case errors.Is(err, backends.ErrInvalid): // a wait's window was freed under it
		return true
	}
	// The peer has left without sending, which is a failure only if someone was counting on it.
	_, waited := t.waiting.state()
	return t.patient && t.inBackground() && !waited && errors.Is(err, backends.ErrPeerLost) && t.queue.comm.Err() == nil
}

// finish ends a task in the background. If it returns a function, the caller has that run the callbacks.
func (t *Task) finish(err error) (callbacks func()) {
	q := t.queue
	result, launched := q.config.Result(&t.op), q.parent != nil && t.fifo != nil
	if err = t.conclude(err); err != nil {
		t.noteFailure(err)
	} else if launched {
		t.measured = t.execution.(backends.DeviceExecution).Elapsed()
	}
	t.advancing.Lock()
	t.over = true
	t.advancing.Unlock()
	callbacks = t.settle(result, err)
	if err != nil && launched {
		// The stream goes on, and the program may use the outputs before it next calls lccl.
		q.logged.Do(func() { slog.Error(err.Error() + "; its outputs on the GPU hold no result") })
	}
	t.forgetStall()
	q.mu.Lock()
	defer q.mu.Unlock()
	t.retire()
	return callbacks
}

// retire takes a task that has ended out of its queue. The caller holds mu.
func (t *Task) retire() {
	t.op = backends.Op{}
	t.terms, t.origin, t.execution = Terms{}, origin{}, nil
	if f := t.fifo; f != nil && f.current == t {
		f.current = nil
	}
	if t.isWait {
		delete(t.queue.waits, t)
	}
	t.queue.ended()
}

func (t *Task) forgetStall() {
	if q := t.queue.root(); q.leaving.Load() {
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.departure.stalled, t)
	}
}
