package sim

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/internal/clock"
)

// Options describe a network.
type Options struct {
	Seed uint64
	// MaxDelay bounds the time that bytes take to arrive, which is chosen for each direction of each stream.
	MaxDelay time.Duration
	// BytesPerSecond is what each direction carries.
	BytesPerSecond int
	// Window is the most bytes that may have been written in one direction and not read.
	Window int
}

// A Network joins every rank to every other.
type Network struct {
	Options
	mu        sync.Mutex
	pipes     map[route]*pipe
	cuts      map[[2]int]bool // by sender and receiver
	endpoints []*Endpoint
}

// A route names a pipe.
type route struct {
	from, to int
	tag      transport.Tag
}

// A pipe is one direction of a stream.
type pipe struct {
	random   *rand.Rand
	delay    time.Duration
	packets  []packet
	unread   int
	busyTill time.Time
}

type packet struct {
	data    []byte
	arrival time.Time
}

// New returns a network of size ranks.
func New(size int, o Options) *Network {
	n := &Network{Options: o, pipes: map[route]*pipe{}, cuts: map[[2]int]bool{}}
	for rank := range size {
		e := &Endpoint{network: n, wake: make(chan struct{}, 1)}
		e.Open = func(peer int, tag transport.Tag) stream.Conn { return link{n, rank, peer, tag} }
		n.endpoints = append(n.endpoints, e)
	}
	return n
}

// Endpoint returns rank's.
func (n *Network) Endpoint(rank int) *Endpoint { return n.endpoints[rank] }

// Cut stops all traffic between two ranks or, with false, lets it go on.
func (n *Network) Cut(a, b int, cut bool) {
	n.change(func() { n.cuts[[2]int{a, b}], n.cuts[[2]int{b, a}] = cut, cut })
}

// Leave has rank leave in good order. What it has sent still arrives.
func (n *Network) Leave(rank int) { n.change(func() { n.endpoints[rank].left = true }) }

// Fail makes rank's waits end with cause, as the failure of its group would.
func (n *Network) Fail(rank int, cause error) { n.change(func() { n.endpoints[rank].failure = cause }) }

func (n *Network) change(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
	for _, e := range n.endpoints {
		e.nudge()
	}
}

func (n *Network) pipe(r route) *pipe {
	p := n.pipes[r]
	if p == nil {
		p = &pipe{random: rand.New(rand.NewPCG(n.Seed, uint64(r.from<<32|r.to<<8|int(r.tag))))}
		p.delay, n.pipes[r] = time.Duration(p.random.Int64N(int64(n.MaxDelay)+1)), p
	}
	return p
}

// A link is a [stream.Conn].
type link struct {
	*Network
	rank, peer int
	tag        transport.Tag
}

// inbound returns the pipe from the peer, and whether it is cut. The caller holds mu.
func (l link) inbound() (_ *pipe, cut bool) {
	return l.pipe(route{l.peer, l.rank, l.tag}), l.cuts[[2]int{l.peer, l.rank}]
}

func (l link) Ended() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	p, _ := l.inbound()
	return len(p.packets) == 0 && l.endpoints[l.peer].left
}

func (l link) Write(header, payload []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := l.pipe(route{l.rank, l.peer, l.tag})
	size := len(header) + len(payload)
	room := min(size, l.Window-p.unread)
	if room == 0 || room < min(size, l.Window/2) { // as in TCP, or packets would get ever smaller
		return 0, nil
	}
	data := make([]byte, 1+p.random.IntN(room))
	copy(data[copy(data, header):], payload)
	if now := time.Now(); p.busyTill.Before(now) {
		p.busyTill = now
	}
	p.busyTill = p.busyTill.Add(time.Duration(len(data)) * time.Second / time.Duration(l.BytesPerSecond))
	p.packets, p.unread = append(p.packets, packet{data, p.busyTill.Add(p.delay)}), p.unread+len(data)
	l.endpoints[l.peer].nudge()
	return len(data), nil
}

func (l link) Read(dst []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p, cut := l.inbound()
	if cut || len(p.packets) == 0 || time.Now().Before(p.packets[0].arrival) {
		return 0, nil
	}
	n := copy(dst, p.packets[0].data)
	if p.packets[0].data = p.packets[0].data[n:]; len(p.packets[0].data) == 0 {
		p.packets = p.packets[1:]
	}
	p.unread -= n
	l.endpoints[l.peer].nudge()
	return n, nil
}

// An Endpoint is a [transport.Endpoint].
type Endpoint struct {
	stream.Queues
	network *Network
	wake    chan struct{}
	woken   atomic.Bool
	// The network's mu guards these.
	left    bool
	failure error
}

func (e *Endpoint) nudge() {
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

// Wake implements [transport.Endpoint].
func (e *Endpoint) Wake() {
	e.woken.Store(true)
	e.nudge()
}

// Progress implements [transport.Endpoint].
func (e *Endpoint) Progress(p *spin.Patience) (bool, error) {
	for !e.TakeEnded() {
		nap, trouble := e.outlook(p.Left(clock.Now()))
		if e.Pump() {
			continue
		}
		if trouble != nil || nap <= 0 || e.woken.Swap(false) {
			return false, trouble
		}
		select {
		case <-e.wake:
		case <-time.After(nap):
		}
	}
	return true, nil
}

// outlook returns the time until the next packet arrives, if that is less than limit, and the group's failure.
func (e *Endpoint) outlook(limit time.Duration) (time.Duration, error) {
	e.network.mu.Lock()
	defer e.network.mu.Unlock()
	for conn := range e.Busy {
		if p, cut := conn.(link).inbound(); len(p.packets) > 0 && !cut && time.Until(p.packets[0].arrival) > 0 {
			limit = min(limit, time.Until(p.packets[0].arrival))
		}
	}
	return limit, e.failure
}

// RoundTrip implements [transport.Endpoint].
func (e *Endpoint) RoundTrip() time.Duration { return e.network.MaxDelay }
