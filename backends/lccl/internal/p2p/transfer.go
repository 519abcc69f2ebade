package p2p

import (
	"fmt"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/internal/ranks"
)

// A transfer is a started send or receive, and its [backends.Execution].
type transfer struct {
	matcher *Matcher
	op      *backends.Op
	peer    *peer // nil for a receive from any source, until it is matched
	id      uint64
	moved   int // bytes of the payload
	// lentUntil is where a send that has been written ends in its stream.
	lentUntil uint64
	posted    uint64 // its number among the receives, while it has no message
	invited   bool   // it has sent an invitation
	holds     int

	// queued is in the list for the stage that it has reached. listed is
	// in the Matcher's pending, and then in ended if it has a token.
	queued, listed node[transfer]
	token          any

	err error
	waiter
}

// maxSpare is how many transfers are kept for later ones, so that a blocking call on each of a few threads allocates nothing.
const maxSpare = 8

func (m *Matcher) newTransfer(op *backends.Op) (t *transfer) {
	if last := len(m.spare) - 1; last >= 0 {
		t, m.spare[last], m.spare = m.spare[last], nil, m.spare[:last]
	} else {
		t = &transfer{matcher: m}
	}
	t.op = op
	m.pending.push(&t.listed, t)
	return t
}

func (t *transfer) attach(p *peer) {
	t.peer = p
	p.transfers++
}

func (t *transfer) finish(err error) {
	m := t.matcher
	m.pending.remove(&t.listed)
	if t.peer != nil {
		t.peer.transfers--
	}
	t.err = err
	if t.end(); t.token != nil {
		m.watched--
		m.report(t)
	}
}

// Withdraw ends a receive that has no message yet, and has not invited one. It leaves any other transfer to run on.
func Withdraw(e backends.Execution) {
	t := e.(*transfer)
	m := t.matcher
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.posted != 0 && !t.invited {
		m.unpost(t)
		t.finish(backends.ErrAborted)
	}
}

// Awaited implements [backends.Execution].
func (t *transfer) Awaited() ([]int, string) {
	m := t.matcher
	m.mu.Lock()
	peer := t.peer
	m.mu.Unlock()
	verb := "send"
	if t.op.Kind == backends.Send {
		verb = "receive"
	}
	what := fmt.Sprintf(" to %s a message with tag %d", verb, t.op.Tag)
	if peer == nil {
		return m.others(), "any rank" + what
	}
	late, why := m.network.Behind(peer.rank)
	return late, ranks.List([]int{peer.rank}) + what + " (" + why + ")"
}

// A waiter is the state of a caller that waits for a transfer, or for any that is watched.
type waiter struct {
	done     bool
	patience spin.Patience
	// These are made when it first has to wait while another drives. A token in wake may be a stale one.
	wake  chan struct{}
	timer *time.Timer
}

func (w *waiter) end() {
	if w.done = true; w.wake != nil {
		select {
		case w.wake <- struct{}{}:
		default:
		}
	}
}

func (m *Matcher) report(t *transfer) {
	m.ended.push(&t.listed, t)
	m.background.end()
}

func (m *Matcher) others() []int {
	others := make([]int, 0, len(m.peers))
	for rank := range m.peers {
		if rank != m.rank {
			others = append(others, rank)
		}
	}
	return others
}
