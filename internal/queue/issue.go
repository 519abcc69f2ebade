package queue

import (
	"cmp"
	"errors"
	"time"

	"lccl/backends"
	"lccl/internal/clock"
	"lccl/internal/fastpath"
)

// Issue accepts an operation on the host, and returns its task, which runs in the background.
//
// If the call is synchronous and nothing is before the operation, it first runs here for a [Slice].
// If that is enough there is no task, and the error is the operation's.
func (q *Queue) Issue(op *backends.Op, terms Terms, synchronous bool) (*Task, error) {
	if synchronous && terms.Ended == nil {
		if call, ok := fastpath.Of(op, q.size); ok {
			return q.run(&call, op.Out.Flat(), op.In.Flat(), &terms)
		}
	}
	from := originIn(q)
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.issue(op, terms, from, synchronous)
}

// Run is a synchronous [Queue.Issue] of a valid call, whose buffers have its sizes.
func (q *Queue) Run(call fastpath.Call, out, in []byte) (*Task, error) {
	return q.run(&call, out, in, nil)
}

// run tries the fast path, as a task would cost as much as a small operation itself. If a peer has not arrived within a few
// microseconds, nothing has been written, but the operation may have begun. So mu is held until it has been issued as usual.
// Call is a pointer so that all the arguments fit in registers, which saves a fifteenth of the time.
func (q *Queue) run(call *fastpath.Call, out, in []byte, terms *Terms) (*Task, error) {
	var done bool
	q.mu.Lock()
	switch {
	case !q.hasFastPath():
	case call.Kind == backends.Send:
		done = q.trySend(call, in)
	case call.Kind == backends.Recv:
		done = q.tryRecv(call, out)
	default:
		done = q.tryCollective(call, out, in)
	}
	if !done {
		return q.runAsUsual(call, out, in, terms)
	}
	q.mu.Unlock()
	return nil, nil
}

func (q *Queue) hasFastPath() bool { return q.fastPath != nil && q.refusal == nil && !q.leaving.Load() }

// trySend is tryCollective for a send. The clock is read once the message is on its way.
func (q *Queue) trySend(call *fastpath.Call, in []byte) bool {
	done := q.fastPath.Send(*call, in)
	if done {
		q.recorder.Instant(q.recorder.Now(), 0, call, len(in), 0)
	}
	return done
}

// tryRecv is tryCollective for a receive. The clock is read while the message may still be on its way.
func (q *Queue) tryRecv(call *fastpath.Call, out []byte) bool {
	at := q.recorder.Now()
	done := q.fastPath.Recv(*call, out)
	if done {
		q.recorder.Instant(at, 0, call, 0, len(out))
	}
	return done
}

// tryCollective reports whether the fast path has finished call, and if so records it.
func (q *Queue) tryCollective(call *fastpath.Call, out, in []byte) bool {
	if call.Part > q.fastPathLimit || entered.count.Load() != 0 || !q.order.freeAt(len(q.order.turns)) || !q.fastPath.Publish(q.numbered+1, *call, in) {
		return false
	}
	at := q.recorder.Now() // the rank would only be waiting
	if !q.fastPath.Finish(out, in) {
		return false
	}
	q.issued++
	q.numbered++
	q.recorder.Instant(at, q.numbered, call, len(in), len(out))
	return true
}

// Start is an asynchronous [Queue.Issue] of a valid collective or send. If the fast path finishes it, it has no task, and only a collective has a number.
func (q *Queue) Start(call fastpath.Call, out, in []byte) (t *Task, seq uint64, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case !q.hasFastPath():
	case call.Kind == backends.Send:
		if q.trySend(&call, in) {
			return nil, 0, nil
		}
	case q.order.claims.expectsClaim(len(in)) && q.tryCollective(&call, out, in):
		return nil, q.numbered, nil
	}
	op := call.Op(out, in)
	t, err = q.issue(&op, Terms{}, originIn(q), false)
	return t, 0, err
}

// runAsUsual releases mu. It is a function of its own to keep run's frame small.
func (q *Queue) runAsUsual(call *fastpath.Call, out, in []byte, terms *Terms) (*Task, error) {
	defer q.mu.Unlock()
	op := call.Op(out, in)
	return q.issue(&op, *cmp.Or(terms, &Terms{}), originIn(q), true)
}

// issue is for a caller that holds mu. It does not let go of that until the task has its position.
func (q *Queue) issue(op *backends.Op, terms Terms, from origin, synchronous bool) (*Task, error) {
	if err := q.refuse(op, from); err != nil {
		terms.end()
		return nil, q.Describe(terms.Label.Name(op.Kind), 0, err)
	}
	at := q.order.position(from.place)
	ordered := op.Kind.IsCollective() || terms.Exclusive != nil
	free := !ordered || q.order.freeAt(at)
	var t *Task
	if synchronous && free && q.spare != nil {
		t, q.spare = q.spare, nil
	} else {
		t = new(Task)
	}
	t.prepare(q, op, terms, from)
	if t.fifo = &q.order; !ordered {
		t.fifo, t.own.queue, t.origin = &t.own, q, origin{}
	}
	t.parks = q.messages.mover != nil && (op.Kind == backends.Send || op.Kind == backends.Recv)
	if q.pending++; op.Kind.IsCollective() {
		q.issued++
	} else if t.isWait {
		q.waits[t] = awaitedMessage{op.Kind, op.Peer, op.Tag}
	}
	// A collective that runs at once is recorded as it starts. That is too late for
	// a receive, whose peer another goroutine may then be writing.
	if !synchronous || !free || !ordered {
		q.recorder.Issue(&t.entry)
	}
	if synchronous && free {
		return t.runForCaller()
	}

	t.background()
	t.allowOverlap()
	f := t.fifo
	// A message always starts here, so that messages are matched in the order issued.
	if !ordered || f.claims.expectsClaim(op.In.Size()) && free && terms.Exclusive == nil && op.Sparse == nil {
		t.startForCaller()
	} else {
		f.claims.prompt.Store(false)
		f.insert(at, turn{task: t})
		f.call()
	}
	t.issuedAt = clock.Now()
	return t, nil
}

// startForCaller runs a task whose fifo is free, for as long as it need not wait, or hardly.
func (t *Task) startForCaller() {
	f, patience := t.fifo, time.Duration(0)
	if f.claims.prompt.Swap(false) && t.isOrdered() && t.footprint == nil && t.op.In.Size() <= smallInput {
		patience = briefTime
	}
	f.begin(t)
	if f.run(patience); patience > 0 && t.future.known() { // no one has had the task, so there are no callbacks
		f.claims.prompt.Store(true)
	}
	if f.current == nil || len(f.turns) > 0 || t.parks {
		f.release()
	} else {
		f.leaveUnclaimed()
	}
}

// refuse says why an operation is not accepted, if it is not.
func (q *Queue) refuse(op *backends.Op, from origin) error {
	switch leaving := q.leaving.Load(); {
	case q.refusal == nil && leaving && !from.callback: // or a busy thread could keep Close waiting for ever
		return errDestroyed
	case q.refusal == nil:
		return nil
	case op.Kind == backends.Recv && errors.Is(q.refusal, backends.ErrPeerLost) && !leaving:
		return nil // a message that arrived before a rank was lost is still delivered
	}
	q.unseen.note(q.refusal)
	return q.refusal
}

// runForCaller runs a task whose fifo is free. It returns the task only if that has not ended.
func (t *Task) runForCaller() (*Task, error) {
	q, f, patience := t.queue, t.fifo, min(Slice, t.timeout)
	f.begin(t)
	done, err := t.advanceForCaller(patience)
	if !done {
		q.recorder.Stall(&t.entry)
		t.background()
		t.startEvent.record(patience)
		t.waiting.change(func() { t.waiting.total = patience })
		f.release()
		return t, nil
	}
	if err == nil {
		q.recorder.End(&t.entry, nil)
	}
	t.retire()
	if f.release(); !q.leaving.Load() { // or Close may still have it
		t.over, q.spare = false, t
	}
	return nil, err
}

// advanceForCaller is the part of runForCaller that does not hold mu.
func (t *Task) advanceForCaller(patience time.Duration) (done bool, err error) {
	t.queue.mu.Unlock()
	defer t.queue.mu.Lock()
	if t.isWait {
		t.advancing.Lock() // Close may look at it
	}
	if done, err = t.advance(patience); t.isWait {
		t.over = done
		t.advancing.Unlock()
	}
	if err != nil {
		if err = t.conclude(err); !t.harmless {
			err = t.queue.Told(err)
		}
	} else if done {
		t.terms.end()
	}
	return done, err
}
