package gpu

import (
	"cmp"
	"context"
	"errors"
	"time"

	"lccl/backends"
	"lccl/internal/cuda"
)

func (c *communicator) Start(op *backends.Op) (backends.Execution, error) {
	if err := c.probe(); err != nil {
		return nil, err
	}
	if op.Launch == nil {
		return nil, backends.Faultf(backends.ErrInvalid, nil, "an operation on a GPU needs a stream")
	}
	if err := c.admit(op); err != nil {
		return nil, err
	}
	capturing, err := c.admitCapture(op)
	if err != nil {
		return nil, err
	}
	return c.start(op, capturing)
}

func (c *communicator) start(op *backends.Op, capturing *capturing) (backends.Execution, error) {
	if capturing != nil {
		op = capturing.mark(op)
	}
	e := &execution{comm: c, op: op, capturing: capturing, flattener: flattener{stream: cuda.Stream(op.Launch.Stream), allocate: op.Launch.Allocate}}
	c.unfinished.Add(1)
	e.callback = c.failureCallbacks.add(op.Launch.Failing)
	c.mu.Lock()
	e.link = c.link(keyOf(op))
	e.launching = queueAt(&e.link.launched)
	var err error
	if op.Kind.IsCollective() {
		e.comparing = queueAt(&e.link.compared)
	} else if op.Access == nil {
		e.comparing.over = make(chan struct{})
		e.comparison, err = c.announce(op) // under mu, so that notices and messages have one order
	}
	c.mu.Unlock()
	if err != nil {
		return nil, e.fail(err)
	}
	return e, nil
}

// persist calls attempt until it succeeds, or for about patience.
func (e *execution) persist(patience time.Duration, attempt func() (bool, error)) (done bool, err error) {
	var began time.Time
	for {
		if done, err = attempt(); done && err == nil {
			e.pause = 0
			return true, nil
		}
		if err = cmp.Or(err, e.comm.probe()); err != nil {
			return false, e.fail(err)
		}
		if began.IsZero() {
			began = time.Now()
		}
		left := patience - time.Since(began)
		e.pause = min(max(e.pause+e.pause/4, firstPause), longestPause)
		if e.mayCompare() {
			err = e.compare(max(min(left, 10*longestPause), 0))
		} else if left > 0 {
			time.Sleep(min(e.pause, left))
		}
		if err != nil {
			return false, e.fail(err)
		}
		if left <= 0 {
			return false, nil
		}
	}
}

func (e *execution) Launch(patience time.Duration) (bool, error) {
	if e.launching.isOver() {
		return true, nil
	}
	return e.persist(patience, e.tryLaunch)
}

func (e *execution) tryLaunch() (launched bool, err error) {
	if e.slot == nil {
		if e.slot, err = e.route(); e.slot == nil || err != nil {
			return false, err
		}
	}
	if !e.launching.hasCome() || e.comm.checkFirst && !e.comparing.isOver() {
		return false, nil
	}
	if err := context.Cause(e.comm.life); err != nil {
		return false, err
	}
	if e.capturing != nil {
		return e.tryCapture()
	}
	defer e.guardLaunch()()
	err = e.withEngine(func(engine Engine) (err error) {
		if !e.enqueued {
			if err := e.enqueue(engine); err != nil {
				return err
			}
		}
		launched, err = engine.Poll()
		if _, left := errors.AsType[*Mismatch](err); !launched || err != nil && !left { // left to Advance
			return err
		}
		return e.seal()
	})
	return launched, err
}

// route returns the slot whose engine is to run the operation, or nil while that connects.
func (e *execution) route() (*slot, error) {
	c, timeout := e.comm, e.timeout()
	s := c.slot(e.link, 0, timeout, c.buildFirst)
	if e.canCompare = s.isConnected(); e.canCompare && c.needsSecond(s, e.op) {
		s = c.slot(e.link, 1, timeout, c.buildSecond)
	}
	if !isClosed(s.ready) {
		return nil, nil
	}
	return s, s.err
}

func (e *execution) enqueue(engine Engine) (err error) {
	l, stream := e.link, e.flattener.stream
	if err := e.takeLatch(); err != nil {
		return err
	}
	if e.op.Access == nil && l.tail != nil && l.tailStream != stream {
		if err := stream.Wait(l.tail.Event); err != nil {
			return err
		}
	}
	if e.start, err = e.comm.marks.record(stream); err != nil {
		return err
	}
	if err := e.flattener.translate(&e.form, e.op, e.comm.Rank(), l.members); err != nil {
		return err
	}
	e.enqueued = true
	return engine.Enqueue(&e.form)
}

// seal puts on the stream what follows the operation, and lets the next be launched.
func (e *execution) seal() (err error) {
	l, stream := e.link, e.flattener.stream
	e.flattener.copyOutputs()
	if err := e.flattener.finish(); err != nil {
		return err
	}
	if err := e.placeLatch(); err != nil {
		return err
	}
	if e.end, err = e.comm.marks.record(stream); err != nil {
		return err
	}
	if e.op.Access == nil {
		e.comm.marks.release(l.tail)
		l.tail, l.tailStream = e.end.hold(), stream
	}
	e.launching.pass()
	return nil
}

func (e *execution) Advance(patience time.Duration) (bool, error) {
	if launched, err := e.Launch(patience); !launched {
		return err != nil, err
	}
	done, err := e.persist(patience, e.tryFinish)
	if done {
		e.release()
	}
	return done || err != nil, err
}

func (e *execution) tryFinish() (ended bool, err error) {
	if e.capturing != nil {
		return e.tryFinishCapture()
	}
	if _, err := e.confirmed(); err != nil {
		return false, err
	}
	s, ok := e.look()
	if !ok {
		return false, context.Cause(e.comm.life)
	}
	if later, ok := errors.AsType[*Mismatch](s.polled); ok && e.op.Kind.IsCollective() && e.op.Seq < later.Seq {
		s.polled = nil
	}
	ended, e.begun, e.elapsed = s.ended, e.begun || s.begun, s.elapsed
	err = e.judge(cmp.Or(s.polled, s.err))
	if errors.Is(err, errHeldBack) {
		return false, nil
	}
	if err == nil && ended && e.mayCompare() {
		err = e.compare(0) // before the caller looks for a failure: the other ranks may have finished and gone
	}
	if ended = ended && e.comparing.isOver(); ended && err == nil {
		ended, err = e.confirmed()
	}
	return ended, cmp.Or(err, context.Cause(e.comm.life))
}

func (e *execution) Elapsed() time.Duration { return e.elapsed }
