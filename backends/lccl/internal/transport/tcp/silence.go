package tcp

import (
	"fmt"
	"time"

	"lccl/backends"
	"lccl/internal/clock"
)

const (
	// lookEvery bounds the system calls that Attend makes.
	lookEvery = 250 * time.Millisecond
	// replaceAfter is the silence after which a connection is given up. TCP's own pauses double, so after a long
	// outage a new connection works much sooner than the old one would, and it may find another address.
	replaceAfter = 5 * time.Second
	// pickedUp is longer than any call that nothing answers. The peer's kernel has taken such a call, and the peer is stopped.
	pickedUp = 15 * time.Second
)

// silence is the part of a Link that times how long its user has waited for a host that does not answer.
// The link's lock guards it.
type silence struct {
	// unanswered is the last sign of silence, and since is when Attend first saw one. Both are zero if there is none.
	unanswered error
	since      clock.Instant
	// called is when the call that is under way began, if any, and looked is when Attend last did.
	called, looked clock.Instant
}

// noteCall records the outcome of a call that was to follow that many connections.
func (l *Link) noteCall(connections int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.called = 0; l.connections == connections {
		if l.unanswered = err; err == nil {
			l.since = 0
		}
	}
}

// Attend says that an operation is waiting for the link. It is called again and again, and costs little.
// While the peer's host is silent, the node's Handler hears for how long that has kept the operation waiting.
func (l *Link) Attend() {
	if d, sign := l.look(clock.Now()); sign != nil {
		l.node.handler.Unanswered(l.peer, d, sign)
	}
}

// failIfNeeded fails the clique for cause, which is this process's own lack of descriptors, unless nothing depends on the link.
// The link goes on trying then, so that a shortage which passes does no harm to a group that is not in use.
func (l *Link) failIfNeeded(cause error) {
	l.mu.Lock()
	awaited := l.looked != 0 && clock.Now().Sub(l.looked) < 2*lookEvery
	l.mu.Unlock()
	if n := l.node; awaited || n.handler.ExpectsCalls() {
		n.handler.Failed(backends.Faultf(backends.ErrSystem, []int{n.Rank}, "rank %d cannot connect to rank %d: %v", n.Rank, l.peer, cause))
	}
}

func (l *Link) look(now clock.Instant) (silent time.Duration, sign error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now.Sub(l.looked) < lookEvery || l.Ended() {
		return 0, nil
	}
	if l.looked = now; l.up {
		waiting, heard := l.socket.awaitsAnswer()
		if !waiting || heard < now.Sub(l.since) {
			l.unanswered, l.since = nil, 0
		}
		if waiting {
			l.unanswered = fmt.Errorf("%v acknowledges nothing", l.socket.remote)
		}
	} else if l.called != 0 && now.Sub(l.called) > pickedUp {
		l.unanswered, l.since = nil, 0
	}
	if l.unanswered == nil {
		return 0, nil
	}
	if l.since == 0 {
		l.since = now
	}
	if silent = now.Sub(l.since); l.up && silent >= replaceAfter {
		l.suspend(l.unanswered)
	}
	return silent, l.unanswered
}
