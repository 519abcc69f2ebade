package rma

import (
	"fmt"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/internal/clock"
	"lccl/internal/ranks"
)

// A wait is a started WaitSignal.
type wait struct {
	window *Window
	op     *backends.Op
	slept  bool
}

func (e *wait) value() uint64 { return e.window.own.signals[e.op.Access.Signal].Load() }
func (e *wait) arrived() bool { return e.value() >= e.op.Access.Value }

func (e *wait) over() bool {
	return e.arrived() || e.window.closed.Load() || e.window.exchange.ctx.Err() != nil
}

// Advance implements [backends.Execution].
func (e *wait) Advance(patience time.Duration) (bool, error) {
	w, network := e.window, e.window.exchange.network
	p, manner := spin.For(patience, e.op.Unattended), network.Manner()
	manner.Goroutines = manner.Goroutines || w.streamed
	if e.arrived() || !e.slept && manner.Poll(&p, e.arrived) {
		return true, nil
	}
	for {
		if e.slept && e.op.Peer != backends.AnySource {
			network.Attend(e.op.Peer)
		}
		// Trouble is looked for first but reported last: a rank may signal, then leave or die.
		closed, trouble := w.closed.Load(), network.Probe()
		stranded := trouble == nil
		if stranded {
			trouble = e.stranded()
		}
		left := p.Left(clock.Now())
		switch {
		case e.arrived():
			return true, nil
		case closed:
			return true, backends.Faultf(backends.ErrInvalid, nil, "the window was freed during the wait")
		case trouble != nil && stranded && e.op.Optional:
			return true, trouble
		case trouble != nil:
			return true, network.Fail(trouble)
		case left <= 0:
			return false, nil
		}
		e.slept = true
		w.own.header.bell.Sleep(min(left, probeEvery), e.over)
	}
}

// expected returns the ranks that may signal.
func (e *wait) expected() (peers []int) {
	x := e.window.exchange
	if e.op.Peer != backends.AnySource {
		return []int{e.op.Peer}
	}
	for rank := range x.size {
		if rank != x.rank || x.size == 1 {
			peers = append(peers, rank)
		}
	}
	return peers
}

// stranded returns an error if all the ranks that may signal have left.
func (e *wait) stranded() error {
	x, peers := e.window.exchange, e.expected()
	for _, peer := range peers {
		if !x.hasGone(peer) {
			return nil
		}
	}
	return backends.Faultf(backends.ErrPeerLost, peers,
		"rank %d waits for signal %d, but %s left the group", x.rank, e.op.Access.Signal, ranks.List(peers))
}

// Awaited implements [backends.Execution].
func (e *wait) Awaited() ([]int, string) {
	a := e.op.Access
	what := fmt.Sprintf("to raise signal %d from %d to %d", a.Signal, e.value(), a.Value)
	if e.op.Peer == backends.AnySource {
		return e.expected(), "any rank " + what
	}
	late, why := e.window.exchange.network.Behind(e.op.Peer)
	return late, fmt.Sprintf("rank %d %s (%s)", e.op.Peer, what, why)
}
