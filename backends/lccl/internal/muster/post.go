package muster

import (
	"context"
	"io"
	"slices"
	"sync"
)

// A Post answers the calls to one rank: before it comes to a muster, during one, and afterwards.
type Post struct {
	rank, size int
	calls      chan *line // from leaders

	mu    sync.Mutex
	state *state
}

// A state is what a post has to say, until changed is closed.
type state struct {
	attending bool
	excluded  []int
	verdict   *Roster
	dropped   bool
	closed    bool
	changed   chan struct{}
}

// NewPost returns the post of rank, in a clique of size.
func NewPost(rank, size int) *Post {
	return &Post{rank: rank, size: size, calls: make(chan *line), state: &state{changed: make(chan struct{})}}
}

func (p *Post) current() *state {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

func (p *Post) change(edit func(*state)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := *p.state
	edit(&next)
	close(next.changed)
	next.changed = make(chan struct{})
	p.state = &next
}

func (p *Post) attend(excluded []int) (leave func()) {
	p.change(func(s *state) { s.attending, s.excluded = true, excluded })
	return func() { p.change(func(s *state) { s.attending = false }) }
}

func (p *Post) decide(verdict *Roster) { p.change(func(s *state) { s.verdict = verdict }) }

func (p *Post) decision() *Roster { return p.current().verdict }

// Drop turns away all who call, as this rank has gone on in another clique than p's.
func (p *Post) Drop() { p.change(func(s *state) { s.dropped = true }) }

// Close makes every Answer return.
func (p *Post) Close() { p.change(func(s *state) { s.closed = true }) }

// Answer takes over a call from peer, which is a member. A lower rank calls to
// lead. A higher one calls to learn whether it has to, and stays on the line.
func (p *Post) Answer(peer int, conn io.ReadWriteCloser) {
	l := newLine(conn, peer, p.size)
	if !p.serve(l) {
		l.hang()
	}
}

// serve reports whether the muster has taken over l.
func (p *Post) serve(l *line) (taken bool) {
	ctx := context.Background()
	for greeted := false; ; {
		var calls chan<- *line
		s := p.current()
		switch {
		case s.verdict != nil:
			l.send(ctx, message{Kind: decided, Roster: s.verdict})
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
