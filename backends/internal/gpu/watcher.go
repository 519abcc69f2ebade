package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"lccl/backends"
	"lccl/internal/bug"
	"lccl/internal/ranks"
)

const (
	// lookEvery bounds how late a failure is found. Nothing announces a replay, so a watcher looks even while there is none.
	lookEvery = 50 * time.Millisecond
	// absenceTime is how long a collective may still take once a rank has left, who may have finished it first.
	absenceTime = 5 * time.Second
)

// A survey is what one look at the graphs has found.
type survey struct {
	steps uint64
	moved bool
	// fault is what a graph has found by itself.
	fault error
	// active has the operations that are running, or whose graph has moved since the last look.
	active []activity
}

type activity struct {
	op   capturedOp
	link *link
	// waited is how long the operation has been running, at the least.
	waited time.Duration
}

// startWatcher is for a caller that holds mu. The watcher is the goroutine that looks at the replays
// while there are graphs. It never calls the driver, where another thread may hold it up.
func (r *replays) startWatcher() {
	if r.quit != nil {
		return
	}
	quit, callback := make(chan struct{}), r.comm.failureCallbacks.add(r.spoil)
	r.quit = quit
	r.watcher.Go(func() {
		if r.watch(quit) {
			r.comm.failureCallbacks.remove(callback)
		}
	})
}

// watch reports whether it has ended for want of graphs.
func (r *replays) watch(quit chan struct{}) (idle bool) {
	for pause := lookEvery; ; {
		next := time.After(pause)
		s, found := r.survey()
		if !found {
			return true
		}
		if cause := context.Cause(r.comm.life); cause != nil {
			// Each replay that is on a stream now waits for this, one after the other.
			if r.spoil(cause); s.moved {
				pause = 0
			}
			pause = min(2*pause+time.Millisecond, lookEvery)
		} else if err := bug.Guard(func() error { return r.judge(s) }); err != nil {
			_ = r.comm.fail(err)
		}
		select {
		case <-quit:
			return false
		case <-next:
		}
	}
}

// survey reports false, and lets another watcher start, if there are no graphs left.
func (r *replays) survey() (s survey, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sweep(); len(r.graphs) == 0 {
		r.quit = nil
		return s, false
	}
	now := time.Now()
	s.steps = r.retired
	for _, graph := range r.graphs {
		s.steps += graph.steps()
		s.fault = cmp.Or(s.fault, graph.mismatch(r.comm.Rank()), graph.words().spoiled.fault(r.comm.Rank()))
		begun, ended := graph.counts()
		moved := begun+ended != graph.seen
		if moved {
			graph.seen, graph.since, s.moved = begun+ended, now, true
		}
		if moved || begun > ended {
			s.active = append(s.active, activity{*graph.opAfter(ended), graph.link, now.Sub(graph.since)})
		}
	}
	return s, true
}

// judge returns the failure that a survey shows, if any.
func (r *replays) judge(s survey) error {
	c := r.comm
	// A death is no failure until a rank needs the dead one, so only then is it looked for.
	heard := c.host.Heard()
	if len(s.active) > 0 {
		heard = c.probe()
	}
	for _, a := range s.active {
		c.pollInBackground(a.op.slot, a.link)
	}
	if heard != nil && !errors.Is(heard, backends.ErrClosed) { // which is this rank's own leaving
		return heard
	}
	if s.fault != nil {
		c.awaitCause(s.fault)
		return s.fault
	}
	r.progress.take(s.steps, lookEvery/2)
	for _, a := range s.active {
		if a.waited >= a.op.timeout {
			return r.timedOut(a.op)
		}
		if a.waited >= absenceTime && a.op.kind.IsCollective() && r.progress.broken != nil {
			return r.progress.broken
		}
	}
	return nil
}

func (r *replays) timedOut(op capturedOp) error {
	name, late, who := op.kind.String(), op.peers, "the GPU of "+ranks.List(op.peers)
	if op.kind.IsCollective() {
		name = fmt.Sprintf("%v #%d", op.kind, op.seq)
		late, who = r.progress.late()
	}
	return backends.Faultf(backends.ErrTimeout, late, "%s, which rank %d replayed from a CUDA graph, reached its timeout of %v waiting for %s",
		name, r.comm.Rank(), op.timeout, cmp.Or(who, "the GPUs to finish it; no rank is known to be late"))
}
