package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"lccl/backends"
	"lccl/internal/cuda"
	"lccl/internal/digest"
)

// A Capturer is an Engine whose operations can be captured in a CUDA graph. What its Enqueue then puts on the
// stream is right at every replay, and runs in the order of the launches with its other operations.
type Capturer interface {
	// CheckCapture refuses with [backends.ErrUnsupported], alike on all ranks, an operation that it cannot capture.
	CheckCapture(op *backends.Op) error
}

// A capturing is what an execution has besides if its stream is being captured. Its operation
// does not run, so the execution is done once that is in the graph and has been compared.
type capturing struct {
	cuda.Capture
	// isFirst is set for the first collective of a graph.
	isFirst bool

	graph *graph // once it is being enqueued
	// minima is set if the graph's identity is checked before the operation.
	minima cuda.Pointer
	// checks are made after the operation.
	checks checks
	// steps counts those of [captureSteps] that have been taken.
	steps int
}

// These mark a collective that is being captured, and one that is a graph's first. It must be so on every rank.
const (
	capturedShape = 7
	firstShape    = 8
)

// admitCapture returns nil for a stream that runs its work. It refuses what cannot be captured before the graph has any of it.
func (c *communicator) admitCapture(op *backends.Op) (_ *capturing, err error) {
	var capture cuda.Capture
	err = c.device.Do(func() (err error) {
		capture, err = cuda.Stream(op.Launch.Stream).Capture()
		return err
	})
	switch {
	case errors.Is(err, cuda.ErrCaptureInvalidated):
		return nil, backends.Faultf(backends.ErrInvalid, nil, "the stream's capture of a CUDA graph has failed at an earlier call")
	case err != nil:
		return nil, c.fail(err)
	case capture.ID == 0:
		return nil, nil
	}
	if err := c.checkCapture(op); err != nil {
		return nil, err
	}
	if op.Launch.Captured != nil {
		*op.Launch.Captured = true
	}
	return &capturing{Capture: capture, isFirst: op.Kind.IsCollective() && !c.replays.hasCollective(capture)}, nil
}

func (c *communicator) checkCapture(op *backends.Op) error {
	if op.Access != nil {
		return unsupportedf("an access to a window cannot be captured in a CUDA graph")
	}
	c.mu.Lock()
	slots := c.link(keyOf(op)).slots
	c.mu.Unlock()
	s := slots[0]
	if s.isConnected() && c.needsSecond(s, op) {
		s = slots[1]
	}
	if !s.isConnected() {
		return unsupportedf("ranks cannot connect while a CUDA graph is captured: run this %v once before the capture", op.Kind)
	}
	return s.use(func(engine Engine) error {
		if capturer, ok := engine.(Capturer); ok {
			return capturer.CheckCapture(op)
		}
		return unsupportedf("the operations of %s cannot be captured in a CUDA graph", s.provider.Name())
	})
}

// mark returns a copy of op that differs, for the comparison, from the same operation when it is run at once.
func (c *capturing) mark(op *backends.Op) *backends.Op {
	marked := *op
	if marked.Shape = digest.Of(op.Shape, capturedShape); c.isFirst {
		marked.Shape = digest.Of(marked.Shape, firstShape)
	}
	return &marked
}

// tryCapture is tryLaunch, once the execution's turn has come.
//
// A collective enters the graph only when the ranks have agreed on it. Messages cannot wait for that, as their
// ends may be issued in any order. Instead their graph does not start before they have been compared.
func (e *execution) tryCapture() (launched bool, err error) {
	if e.op.Kind.IsCollective() && !e.enqueued {
		if !e.comparing.isOver() {
			return false, nil
		}
		if err := e.comm.connectProgress(e.link, e.timeout()); err != nil {
			return false, err
		}
	}
	err = e.withEngine(func(engine Engine) error {
		for c := e.capturing; c.steps < len(captureSteps); c.steps++ {
			if settled, err := engine.Poll(); !settled || err != nil {
				return err
			}
			if err := captureSteps[c.steps](e, engine); err != nil {
				return err
			}
		}
		launched = true
		return nil
	})
	return launched, err
}

// captureSteps put an operation in its graph. Each waits until what the last gave to the engine is on the stream.
var captureSteps = [...]func(*execution, Engine) error{
	(*execution).beginCaptured, (*execution).addCaptured, (*execution).confirmCaptured, (*execution).sealCaptured,
}

// beginCaptured puts in the graph what precedes the operation.
func (e *execution) beginCaptured(engine Engine) (err error) {
	c, stream := e.capturing, e.flattener.stream
	if c.graph, err = e.comm.replays.add(c.Capture, e.link, e.slot, e.op); err != nil {
		return err
	}
	s := c.graph
	if s.tail != nil && s.tailStream != stream {
		if err := stream.Wait(s.tail.Event); err != nil {
			return err
		}
	}
	if err := e.slot.kernels.Tally(stream, s.beginning(s.tail == nil)); err != nil {
		return err
	}
	e.enqueued = true
	if _, compares := engine.(Fingerprinter); c.isFirst && !compares && e.comm.Size() > 1 {
		c.minima, err = e.enqueueIdentity(engine)
	}
	return err
}

func (e *execution) addCaptured(engine Engine) error {
	if e.capturing.minima != 0 {
		if err := e.checkIdentity(e.capturing.minima); err != nil {
			return err
		}
	}
	if err := e.flattener.translate(&e.form, e.op, e.comm.Rank(), e.link.members); err != nil {
		return err
	}
	if e.needsStamps() && !e.op.Kind.IsCollective() {
		if err := e.stampMessages(); err != nil {
			return err
		}
	}
	e.form.Captured = true
	return engine.Enqueue(&e.form)
}

func (e *execution) confirmCaptured(engine Engine) error {
	if e.needsStamps() && e.op.Kind.IsCollective() {
		return e.sumStamps(engine)
	}
	return e.checksumReceived()
}

func (e *execution) sealCaptured(Engine) error {
	s, stream := e.capturing.graph, e.flattener.stream
	// The latch reads the checks, so it comes before the scratch memory is given back.
	e.flattener.copyOutputs()
	latch := s.ending(e.form.Stop, e.capturing.checks)
	if err := cmp.Or(e.slot.kernels.Latch(stream, latch, fillsOf(e.op, e.comm.Rank())), e.flattener.finish()); err != nil {
		return err
	}
	end, err := e.comm.marks.record(stream)
	if err != nil {
		return err
	}
	e.comm.marks.release(s.tail)
	s.tail, s.tailStream = end, stream
	e.launching.pass()
	return nil
}

// tryFinishCapture is tryFinish.
func (e *execution) tryFinishCapture() (ended bool, err error) {
	if err := context.Cause(e.comm.life); err != nil || !e.comparing.isOver() {
		return false, err
	}
	e.comm.replays.compared(e.capturing.graph)
	return true, nil
}

// connectProgress is called by all ranks for each collective that they capture, once they have agreed on it.
func (c *communicator) connectProgress(l *link, timeout time.Duration) error {
	p := &c.replays.progress
	if c.Size() == 1 || p.connected.Load() {
		return nil
	}
	ctx, stop := c.whileWell(context.Background(), timeout)
	defer stop()
	host, err := c.gather(ctx, fmt.Sprintf("device %q, replays", c.label), l.members)
	if err == nil {
		p.host = host
		p.connected.Store(true)
	}
	return err
}

// add notes an operation that is about to enter a graph, and returns the record of that. It needs a current context.
// The graph does not start until [replays.compared] has been called for the operation.
func (r *replays) add(capture cuda.Capture, l *link, engine *slot, op *backends.Op) (*graph, error) {
	key := graphKey{capture.ID, l.key}
	r.mu.Lock()
	s := r.graphs[key]
	r.mu.Unlock()
	if s == nil { // no other call makes this one, as a link's operations take turns
		memory, err := r.takeMemory()
		if err != nil {
			return nil, err
		}
		lifetime, err := capture.Graph.Track()
		if err != nil {
			return nil, err
		}
		s = &graph{link: l, lifetime: lifetime, memory: memory}
	}
	captured := capturedOp{
		kind: op.Kind, seq: op.Seq, peers: peersOf(op), timeout: cmp.Or(op.Launch.Timeout, defaultTimeout), failing: op.Launch.Failing, slot: engine,
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		if r.graphs[key] == nil {
			s.lifetime.Close()
		}
		return nil, backends.ErrClosed
	}
	s.append(captured)
	s.uncompared++
	s.words().allowed.Store(0)
	if r.graphs == nil {
		r.graphs = map[graphKey]*graph{}
	}
	r.graphs[key] = s
	r.startWatcher()
	return s, nil
}
