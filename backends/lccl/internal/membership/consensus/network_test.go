package consensus

import (
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

// A network is the simulated processes and connections of one history. It waits
// only on channels and timers, so under testing/synctest it has a virtual clock.
type network struct {
	mu      sync.Mutex
	changed chan struct{}
	random  *rand.Rand
	latency time.Duration // the most that a message takes on a link that works

	side    []int // ranks on different sides cannot reach each other
	rejects bool  // a call across sides fails at once, where otherwise it waits
	stopped []bool
	ended   []bool
	streams []*stream
	conns   []*conn
}

func newNetwork(random *rand.Rand, size int, latency time.Duration) *network {
	return &network{
		changed: make(chan struct{}), random: random, latency: latency,
		side: make([]int, size), stopped: make([]bool, size), ended: make([]bool, size),
	}
}

// change runs edit under the lock, delivers what can now arrive, and wakes all who wait.
func (n *network) change(edit func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	edit()
	for _, s := range n.streams {
		for len(s.flight) > 0 && !s.reset && n.side[s.from] == n.side[s.to] && !s.flight[0].due.After(time.Now()) {
			s.flight[0].arrive()
			s.flight = s.flight[1:]
		}
	}
	close(n.changed)
	n.changed = make(chan struct{})
}

// await returns once done, which runs under the lock, has returned true.
func (n *network) await(ctx context.Context, done func() bool) error {
	for {
		n.mu.Lock()
		ok, changed := done(), n.changed
		n.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// A stream is one direction of a connection. What is sent on it arrives in order, until it is reset.
type stream struct {
	from, to int
	flight   []packet
	reset    bool
}

type packet struct {
	due    time.Time
	arrive func()
}

// The methods from here to end need the lock.

func (n *network) newStream(from, to int) *stream {
	s := &stream{from: from, to: to}
	n.streams = append(n.streams, s)
	return s
}

func (n *network) send(s *stream, arrive func()) {
	delay := time.Duration(1 + n.random.Int64N(int64(n.latency)))
	s.flight = append(s.flight, packet{time.Now().Add(delay), arrive})
	time.AfterFunc(delay, func() { n.change(func() {}) })
}

func (n *network) connect(from, to int) (near, far *conn) {
	near, far = &conn{network: n, out: n.newStream(from, to)}, &conn{network: n, out: n.newStream(to, from)}
	near.other, far.other = far, near
	n.conns = append(n.conns, near, far)
	return near, far
}

// resetBetween breaks every connection of two ranks.
func (n *network) resetBetween(a, b int) {
	for _, s := range n.streams {
		s.reset = s.reset || s.from == a && s.to == b || s.from == b && s.to == a
	}
}

// loseSome drops what rank has in flight on some connections, as if it had died between two writes.
func (n *network) loseSome(rank int) {
	for _, c := range n.conns {
		if c.out.from == rank && !c.closed && n.random.IntN(2) == 0 {
			c.out.flight = nil
		}
	}
}

// end closes all of rank's connections, as its kernel would.
func (n *network) end(rank int) {
	n.ended[rank], n.stopped[rank] = true, false
	for _, c := range n.conns {
		if c.out.from == rank {
			c.shut()
		}
	}
}

// A conn is one end of a connection.
type conn struct {
	*network
	other       *conn
	out         *stream
	received    []byte
	eof, closed bool
}

func (c *conn) shut() {
	if !c.closed {
		c.closed = true
		c.send(c.out, func() { c.other.eof = true })
	}
}

func (c *conn) Read(p []byte) (n int, err error) {
	_ = c.await(context.Background(), func() bool {
		switch {
		case c.closed:
			err = io.ErrClosedPipe
		case c.stopped[c.out.from]:
		case len(c.received) > 0:
			n = copy(p, c.received)
			c.received = c.received[n:]
		case c.eof, c.out.reset:
			err = io.EOF
		}
		return n > 0 || err != nil
	})
	return n, err
}

func (c *conn) Write(p []byte) (n int, err error) {
	_ = c.await(context.Background(), func() bool {
		switch {
		case c.closed, c.out.reset:
			err = io.ErrClosedPipe
		case !c.stopped[c.out.from]:
			data := slices.Clone(p)
			c.send(c.out, func() { c.other.received = append(c.other.received, data...) })
			n = len(p)
		}
		return n > 0 || err != nil
	})
	return n, err
}

func (c *conn) Close() error {
	c.change(c.shut)
	return nil
}
