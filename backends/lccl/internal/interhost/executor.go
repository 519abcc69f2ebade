package interhost

import (
	"encoding/binary"
	"errors"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/intrahost"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/tuning"
	"lccl/internal/clock"
)

// stepsPerLook is how many steps may pass without a look at the clock.
const stepsPerLook = 32

// Config is what an Executor is made of.
type Config struct {
	Rank      int
	Placement *topology.Placement
	Tuning    *tuning.Table
	Health    *membership.Health
	Progress  *membership.Progress
	Host      *intrahost.Lockstep
	Endpoint  transport.Endpoint
}

// An Executor is the [backends.Execution] of the collective that it has begun last.
type Executor struct {
	Config
	planner *plan.Planner
	memory  memory
	failed  atomic.Bool

	op    *backends.Op
	terms fingerprint.Fingerprint
	// agreed is set once outputs may be written, and stalled while the other ranks are told whom this one waits for.
	agreed, stalled bool

	plan      *plan.Plan
	stage     int         // the next to be loaded
	steps     []plan.Step // what is left of the current stage
	transfers []transport.Transfer
	// afterwards, if set, is called when the plan has ended. It may load another.
	afterwards func() error

	onHost backends.Op
	begun  bool // the first of steps is on this host, and has been begun
}

// New returns an Executor, which must be closed.
func New(c Config) *Executor {
	return &Executor{Config: c, planner: plan.NewPlanner(c.Placement, c.Tuning, c.Rank)}
}

// Close frees the scratch memory. The Endpoint must have let go of it.
func (e *Executor) Close() {
	e.memory.release()
	e.planner, e.plan, e.steps = nil, nil, nil
}

// Failed reports whether a collective has. Any goroutine may call it.
func (e *Executor) Failed() bool { return e.failed.Load() }

// Begin starts op, which is to be checked by terms.
func (e *Executor) Begin(op *backends.Op, terms fingerprint.Fingerprint) {
	e.op, e.terms, e.agreed, e.stalled = op, terms, false, false
	terms.Encode(&e.memory.ours)
	e.load(plan.RequestOf(op), op.In, op.Out)
	e.noteProgress()
}

func (e *Executor) load(r plan.Request, in, out backends.Buffer) {
	e.plan, e.stage, e.steps, e.afterwards = e.planner.For(r), 0, nil, nil
	e.memory.in, e.memory.out = in, out
	binary.NativeEndian.PutUint64(e.memory.balance[:], e.plan.Balance)
}

// Advance implements [backends.Execution].
func (e *Executor) Advance(patience time.Duration) (bool, error) {
	p := spin.For(patience, e.op.Unattended)
	done, err := e.advance(&p)
	if err == nil && !done {
		err = e.Health.Err()
	}
	if err != nil {
		e.failed.Store(true)
		return true, e.Health.Fail(err)
	}
	if !done || e.stalled {
		e.stalled = !done
		e.noteProgress()
	}
	if done {
		e.memory.in, e.memory.out = backends.Buffer{}, backends.Buffer{}
	}
	return done, nil
}

func (e *Executor) advance(p *spin.Patience) (bool, error) {
	for count := 1; ; count++ {
		if len(e.steps) == 0 {
			if more, err := e.nextStage(); !more || err != nil {
				return err == nil, err
			}
			continue
		}
		if count%stepsPerLook == 0 && p.Left(clock.Now()) <= 0 {
			return false, nil
		}
		step := &e.steps[0]
		if step.Action == plan.CheckBalance && binary.NativeEndian.Uint64(e.memory.buffer(step.From, step.DType).Flat()) != 0 {
			e.findUnequalParts()
			continue
		}
		if done, err := e.take(step, p); !done || err != nil {
			return false, err
		}
		e.steps = e.steps[1:]
	}
}

func (e *Executor) nextStage() (more bool, err error) {
	if e.stage == e.plan.Stages {
		if e.afterwards == nil {
			return false, nil
		}
		return true, e.afterwards()
	}
	stage := e.plan.Stage(e.stage)
	e.stage++
	if len(e.transfers) <= stage.Transfers { // those of the last stage are all done
		e.transfers = make([]transport.Transfer, stage.Transfers+1)
	}
	e.steps = stage.Steps
	if err := e.memory.reserve(&stage.Scratch); err != nil {
		return false, e.Health.Blaming("run the operation", err)
	}
	return true, nil
}

func (e *Executor) transfer(step *plan.Step) *transport.Transfer {
	if step.Transfer == 0 {
		return nil
	}
	return &e.transfers[step.Transfer]
}

// take works on one step, and reports whether it has ended.
func (e *Executor) take(step *plan.Step, p *spin.Patience) (done bool, err error) {
	switch m := &e.memory; step.Action {
	case plan.Send:
		e.Endpoint.Send(step.Peer, m.buffer(step.From, step.DType))
	case plan.Recv:
		e.Endpoint.Recv(step.Peer, m.buffer(step.To, step.DType), e.transfer(step))
	case plan.Wait:
		return e.wait(e.transfer(step), p)
	case plan.Push:
		_, err = e.wait(nil, new(spin.Patience))
	case plan.Copy:
		copyBuffer(m.buffer(step.To, step.DType), m.buffer(step.From, step.DType))
	case plan.Reduce:
		m.reduce(step, e.plan.Weights)
	case plan.OnHost:
		return e.runOnHost(step, p)
	case plan.Compare:
		if theirs := fingerprint.Decode(&m.theirs); theirs != e.terms {
			err = e.disagreementWith(step.Peer, theirs)
		}
	case plan.Agreed:
		e.agreed = true
	case plan.CheckBalance: // advance has seen to it
	}
	return true, err
}

func (e *Executor) wait(t *transport.Transfer, p *spin.Patience) (done bool, err error) {
	done, err = e.Endpoint.Progress(t, p)
	e.noteLaggard(e.Endpoint.Laggard()+1, done)
	if left, ok := errors.AsType[*transport.LeftError](err); ok {
		err = membership.LeftEarly(left.Peer, e.terms.Name(e.op.Seq))
	}
	return done, err
}

func (e *Executor) runOnHost(step *plan.Step, p *spin.Patience) (done bool, err error) {
	if !e.begun {
		e.begun, e.onHost = true, backends.Op{
			Kind: step.Collective, DType: step.DType, Reduce: step.Op, Peer: step.Peer, Seq: e.op.Seq, Factor: e.op.Factor,
			In: e.memory.buffer(step.From, step.DType), InCounts: step.FromCounts,
			Out: e.memory.buffer(step.To, step.DType), OutCounts: step.ToCounts,
		}
		if err := e.Host.Begin(&e.onHost, e.terms, nil); err != nil {
			return true, err
		}
	}
	done, err = e.Host.Run(p)
	e.noteLaggard(e.onHost.Laggard, done)
	e.begun = !done
	return done, err
}

// noteLaggard keeps the first rank that was waited for, or else the one that the operation has stalled on.
func (e *Executor) noteLaggard(laggard int, done bool) {
	if laggard != 0 && (e.op.Laggard == 0 || !done) {
		e.op.Laggard = laggard
	}
}

func (e *Executor) noteProgress() {
	var waitingFor []int
	if e.stalled {
		waitingFor = e.waitingFor()
	}
	e.Progress.Note(e.op.Seq, e.terms, waitingFor)
}

// waitingFor returns the ranks that the current step needs.
func (e *Executor) waitingFor() []int {
	if e.begun {
		late, _ := e.Host.Awaited()
		return late
	}
	return e.Endpoint.Awaited()
}

// Awaited implements [backends.Execution].
func (e *Executor) Awaited() ([]int, string) { return e.Progress.Late(e.waitingFor(), e.op.Seq) }

// Hold implements [backends.Holder]. Nothing is written before the agreement has ended, or outside Advance.
func (e *Executor) Hold() bool { return !e.agreed }

// Release implements [backends.Holder].
func (e *Executor) Release() {}
