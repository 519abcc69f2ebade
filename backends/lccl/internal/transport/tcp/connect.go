package tcp

import (
	"errors"
	"io"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/transport/stripe"
	"lccl/internal/clock"
)

const (
	// The pause after a failed call doubles between these.
	firstPause, longestPause = 5 * time.Millisecond, time.Second
	// So does the pause before a link that is in use tries the preferred route again.
	firstProbe, longestProbe = time.Second, time.Minute
	// knockEvery is how long a rank waits to be called back. The other may have left before it could.
	knockEvery = 2 * time.Second
	// unaskedTime is how long a call that is to come unasked has before a knock, which costs as much as the call.
	unaskedTime = 20 * time.Millisecond
)

// connect calls until the link has had more than that many connections, or there is no point.
func (l *Link) connect(connections int, cause error) {
	n := l.node
	for pause := firstPause; n.ctx.Err() == nil; pause = min(2*pause, longestPause) {
		if cause != nil && n.handler.GivesUp(l.peer, cause) {
			l.end(connections)
			return
		}
		l.mu.Lock()
		changed, done := l.changed, l.connections > connections
		if !done {
			l.called = clock.Now()
		}
		l.mu.Unlock()
		if done {
			return
		}
		wait := pause
		if l.isCaller() {
			cause = l.call()
		} else if cause = l.knock(connections, changed); cause == nil {
			wait = knockEvery
		}
		if session.IsExhaustion(cause) {
			l.failIfNeeded(cause)
		}
		l.noteCall(connections, cause)
		l.pause(wait, changed)
	}
}

// pause returns after d, or sooner if changed is closed or the node leaves.
func (l *Link) pause(d time.Duration, changed <-chan struct{}) {
	select {
	case <-l.node.ctx.Done():
	case <-changed:
	case <-time.After(d):
	}
}

// end marks the link as Ended, unless the peer's own call has come meanwhile.
func (l *Link) end(connections int) {
	l.mu.Lock()
	if l.connections == connections {
		l.ended.Store(true)
		l.announceChange()
	}
	l.mu.Unlock()
	l.node.handler.Changed(l.purpose.base())
}

func (l *Link) call() error {
	n := l.node
	conn, err := n.Call(n.ctx, l.peer, uint32(l.purpose))
	if err != nil {
		return err
	}
	attempt := l.beginAttempt()
	if err = l.exchange(conn, attempt); err == nil && conn.Fallback {
		n.spawn(func() { l.returnToPreferred(conn, attempt) })
	}
	return err
}

// returnToPreferred replaces conn, which is attempt's, once a better route works again.
// Otherwise one flap of a fast link would leave a job on the slow one for days.
func (l *Link) returnToPreferred(conn *session.Conn, attempt int) {
	n := l.node
	for pause, moved := firstProbe, uint64(0); n.ctx.Err() == nil; pause = min(2*pause, longestProbe) {
		l.pause(pause, nil)
		l.mu.Lock()
		replaced, idle := l.attempt != attempt || l.Ended(), l.sent+l.received == moved
		moved = l.sent + l.received
		l.mu.Unlock()
		if replaced {
			return
		}
		if !idle && n.FindsBetter(n.ctx, l.peer, conn) {
			l.mu.Lock()
			if l.attempt == attempt && l.up {
				l.suspend(errPreferred)
			}
			l.mu.Unlock()
			return
		}
	}
}

// answer takes over the lower rank's call.
func (l *Link) answer(conn *session.Conn) {
	attempt := l.beginAttempt()
	conn.Accept() // or else the exchange fails
	if err := l.exchange(conn, attempt); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !l.up {
			l.suspend(err)
			// A knock that waits for this call would otherwise wait in vain. But the next call would lack a descriptor too.
			if !errors.Is(err, errNoDescriptor) {
				l.announceChange()
			}
		}
	}
}

// lacksCall reports whether the peer has yet to begin replacing that many connections.
func (l *Link) lacksCall(connections int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.connections == connections && !l.exchanging
}

// knock asks the lower rank to call, unless it has.
func (l *Link) knock(connections int, changed <-chan struct{}) error {
	n := l.node
	// In a collective the peer makes its first call unasked, so a knock only finds out whether it has gone.
	// One at a time is enough for that, and spares a large job a second handshake for each link.
	// A further stripe is the sender's idea alone, so that is no case of this.
	if connections == 0 && l.purpose.base() == Collectives && l.purpose.number()%stripe.Most == 0 {
		l.pause(unaskedTime, changed)
		n.knocking.Lock()
		defer n.knocking.Unlock()
	}
	if !l.lacksCall(connections) {
		return nil
	}
	conn, err := n.Call(n.ctx, l.peer, uint32(l.purpose|knock))
	if err != nil {
		return err
	}
	defer conn.Close()
	// Mostly both ends notice a break. The peer gives up its connection only for this byte, so not one that it has just made.
	if l.lacksCall(connections) {
		_, err = conn.Write([]byte{0})
	}
	return err
}

// answerKnock takes over the higher rank's call.
func (l *Link) answerKnock(conn *session.Conn) {
	defer conn.Close()
	l.mu.Lock()
	connections := l.connections
	if !l.up {
		l.suspend(nil)
		l.announceChange() // the network is back, so the next call need not wait
	}
	l.mu.Unlock()
	if !conn.Accept() {
		return
	}
	err := auth.During(l.node.ctx, conn.Socket, func() error {
		_, err := io.ReadFull(conn, make([]byte, 1))
		return err
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil && l.connections == connections {
		l.suspend(errKnocked)
	}
}
