package consensus

import (
	"context"
	"io"
	"slices"
	"sync"
)

// An Acceptor answers the calls to one rank: before it comes to an agreement, during one, and afterwards.
type Acceptor struct {
	rank, size int
	calls      chan *session // from leaders

	mu    sync.Mutex
	state *state
}

// A state is what an acceptor has to say, until changed is closed.
type state struct {
	attending bool
	excluded  []int
	verdict   *Proposal
	dropped   bool
	closed    bool
	changed   chan struct{}
}

// NewAcceptor returns the acceptor of rank, in a clique of size.
func NewAcceptor(rank, size int) *Acceptor {
	return &Acceptor{rank: rank, size: size, calls: make(chan *session), state: &state{changed: make(chan struct{})}}
}

func (p *Acceptor) current() *state {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

func (p *Acceptor) change(edit func(*state)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := *p.state
	edit(&next)
	close(next.changed)
	next.changed = make(chan struct{})
	p.state = &next
}

func (p *Acceptor) attend(excluded []int) (leave func()) {
	p.change(func(s *state) { s.attending, s.excluded = true, excluded })
	return func() { p.change(func(s *state) { s.attending = false }) }
}

// Drop turns away all who call, as this rank has gone on in another clique than p's.
func (p *Acceptor) Drop() { p.change(func(s *state) { s.dropped = true }) }

// Close makes every Answer return.
func (p *Acceptor) Close() { p.change(func(s *state) { s.closed = true }) }

// Answer takes over a call from peer, which is a member. A lower rank calls to
// lead. A higher one calls to learn whether it has to, and stays connected.
func (p *Acceptor) Answer(peer int, conn io.ReadWriteCloser) {
	l := newSession(conn, peer, p.size)
	if !p.serve(l) {
		l.close()
	}
}

// serve reports whether the agreement has taken over l.
func (p *Acceptor) serve(l *session) (taken bool) {
	ctx := context.Background()
	for greeted := false; ; {
		var calls chan<- *session
		s := p.current()
		switch {
		case s.verdict != nil:
			l.send(ctx, message{Kind: decided, Proposal: s.verdict})
			return false
		case s.closed, greeted && !s.attending:
			return false
		case s.dropped, s.attending && slices.Contains(s.excluded, l.peer):
			l.send(ctx, message{Kind: excluded})
			return false
		case !s.attending:
		case l.peer < p.rank:
			calls = p.calls
		case !greeted:
			l.send(ctx, message{Kind: here})
			greeted = true
		}
		select {
		case calls <- l:
			return true
		case <-l.broken:
			return false
		case <-s.changed:
		}
	}
}
