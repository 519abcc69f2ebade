package p2p

import (
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/internal/clock"
	"lccl/internal/ranks"
)

// A Network is a communicator, as messages see it.
type Network interface {
	// Link returns the stream to peer. It is called once for each.
	Link(peer int) stream.Link
	// Callers calls visit for, at least, each rank that has written to this one.
	Callers(visit func(peer int))

	// Mark returns a token for Await.
	Mark() uint32
	// Await waits until a link may have changed since mark, or Nudge was called, or
	// a rank has left or failed, and reports whether the wait was brief. It may
	// return early. One goroutine at a time calls it.
	Await(mark uint32, p *spin.Patience) (brief bool)
	Nudge()

	// Left reports whether peer has left, and all that it wrote can be read.
	Left(peer int) bool
	// Err returns the communicator's failure, if it has one.
	Err() error
	// Probe is Err, but may also find a rank dead. That becomes the failure only through Fail.
	Probe() error
	// Behind says who is to blame for peer's absence, and why: such as peer, and "last reached all_reduce #40".
	Behind(peer int) (late []int, why string)
	// Fail fails the communicator, and returns its first cause.
	Fail(cause error) error
}

// Limits bound what a rank holds for messages that no receive has matched.
// All ranks have the same.
type Limits struct {
	// Eager is the largest message that may be sent before its receive starts.
	Eager int
	// Credit is the bytes of such messages that one rank may have at another.
	Credit int
	// Frame is the largest data frame. Grants pass between frames.
	Frame int
}

const (
	// eagerOverhead is charged for each eager message, so that empty ones are bounded too.
	eagerOverhead = 128
	// maxOffers bounds the unmatched offers of one rank at another. Its later sends queue.
	maxOffers = 1 << 16
	// passesPerLook is how often a busy driver looks at the clock.
	passesPerLook = 16
)

// A Matcher is one rank's sends and receives.
type Matcher struct {
	network Network
	rank    int
	limits  Limits
	driver  chan struct{} // holds a token while someone drives

	// mu guards all that follows, the peers, and the transfers' buffers.
	mu         sync.Mutex
	peers      []*peer             // by rank; nil until used
	active     []*peer             // those that have been used
	posted     map[int][]*transfer // receives without a message, by tag, oldest first
	arrived    map[int][]*message  // messages without a receive, likewise
	pending    map[*transfer]struct{}
	wildcards  int // posted receives from any source
	failure    error
	failedTags map[int]bool // those of the receives that have failed
	held       map[int]int  // how many receives of each tag are held
	closed     bool
}

// New returns the Matcher of rank, among size ranks.
func New(network Network, rank, size int, limits Limits) *Matcher {
	return &Matcher{
		network: network, rank: rank, limits: limits,
		driver:     make(chan struct{}, 1),
		peers:      make([]*peer, size),
		posted:     map[int][]*transfer{},
		arrived:    map[int][]*message{},
		held:       map[int]int{},
		pending:    map[*transfer]struct{}{},
		failedTags: map[int]bool{},
	}
}

// A transfer is a started send or receive.
type transfer struct {
	matcher *Matcher
	op      *backends.Op
	peer    *peer // nil for a receive from any source, until it is matched
	id      uint64
	moved   int // bytes of the payload

	done bool
	err  error
	wake chan struct{} // made by a waiter that is not the driver; closed when done
}

// Start begins a send or a receive.
func (m *Matcher) Start(op *backends.Op) (backends.Execution, error) {
	t := &transfer{matcher: m, op: op}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failure != nil && (m.closed || op.Kind == backends.Send || m.failedTags[op.Tag]) {
		return nil, m.failure
	}
	m.pending[t] = struct{}{}
	if op.Peer != backends.AnySource {
		t.attach(m.peer(op.Peer))
	}
	var err error
	if op.Kind == backends.Send {
		t.peer.unsent = append(t.peer.unsent, t)
	} else {
		err = m.post(t)
	}
	if err == nil && t.peer != nil {
		_, err = t.peer.push()
	}
	if err != nil {
		m.fail(err)
	}
	if len(m.driver) > 0 {
		m.network.Nudge()
	}
	return t, nil
}

func (m *Matcher) peer(rank int) *peer {
	if m.peers[rank] == nil {
		m.peers[rank] = newPeer(m, rank)
		m.active = append(m.active, m.peers[rank])
	}
	return m.peers[rank]
}

func (t *transfer) attach(p *peer) {
	t.peer = p
	p.transfers++
}

func (t *transfer) finish(err error) {
	t.done, t.err = true, err
	delete(t.matcher.pending, t)
	if t.peer != nil {
		t.peer.transfers--
	}
	if t.wake != nil {
		close(t.wake)
	}
}

// fail ends every transfer. Afterwards nothing touches their buffers.
func (m *Matcher) fail(cause error) {
	m.failure = m.network.Fail(cause)
	for t := range m.pending {
		if t.op.Kind == backends.Recv {
			m.failedTags[t.op.Tag] = true
		}
		t.finish(m.failure)
	}
	clear(m.posted)
	m.wildcards = 0
	for _, p := range m.active {
		p.stop()
	}
}

// Advance implements [backends.Execution].
func (t *transfer) Advance(patience time.Duration) (bool, error) {
	m, p := t.matcher, spin.For(patience, t.op.Unattended)
	if !t.takeOver(&p) {
		m.mu.Lock()
		defer m.mu.Unlock()
		return t.done, t.err
	}
	defer func() { <-m.driver }()
	var trouble error
	for passes := 1; ; passes++ {
		mark := m.network.Mark()
		moved, done := m.pump(t, trouble)
		switch {
		case done:
			return true, t.err
		case trouble != nil, moved && passes%passesPerLook != 0:
		case (p.None() || passes > 1) && p.Left(clock.Now()) <= 0:
			if trouble = m.network.Probe(); trouble == nil {
				return false, nil
			}
		case !moved && !m.network.Await(mark, &p):
			trouble = m.network.Probe()
		}
	}
}

// takeOver makes the caller the driver, unless t ends or patience runs out first.
func (t *transfer) takeOver(p *spin.Patience) bool {
	m := t.matcher
	m.mu.Lock()
	if t.done {
		m.mu.Unlock()
		return false
	}
	select {
	case m.driver <- struct{}{}:
		m.mu.Unlock()
		return true
	default:
	}
	if t.wake == nil {
		t.wake = make(chan struct{})
	}
	m.mu.Unlock()

	timer := time.NewTimer(p.Left(clock.Now()))
	defer timer.Stop()
	select {
	case m.driver <- struct{}{}:
		return true
	case <-t.wake:
	case <-timer.C:
	}
	return false
}

// pump moves some bytes on each link that a transfer waits for, and reports
// whether any moved and whether t is done.
func (m *Matcher) pump(t *transfer, trouble error) (moved, done bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.done {
		return false, true
	}
	// Departures and failures are looked at first but acted on last, so that a
	// message which was sent before either is still delivered.
	if trouble == nil {
		trouble = m.network.Err()
	}
	var stranded []stranding
	if trouble == nil {
		stranded = m.stranded()
	}
	if m.wildcards > 0 {
		m.network.Callers(func(rank int) { m.peer(rank) })
	}
	for _, p := range m.active {
		if p.transfers == 0 && m.wildcards == 0 {
			continue
		}
		pulled, err := p.pull()
		pushed := false
		if err == nil {
			pushed, err = p.push()
		}
		if err != nil {
			m.fail(err)
			return false, true
		}
		moved = moved || pulled || pushed
	}
	if trouble != nil && !moved {
		m.fail(trouble)
	} else if !moved {
		m.end(stranded)
	}
	return moved, t.done
}

// Drain reads some of what rank has sent, without waiting for a receive, and reports whether there
// was any. The credit that rank has bounds the memory which that takes.
func (m *Matcher) Drain(rank int) (moved bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return false
	}
	moved, err := m.peer(rank).pull()
	if err != nil {
		m.fail(err)
	}
	if moved {
		m.network.Nudge() // the driver may be asleep, waiting for what has just been read
	}
	return moved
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
	if peer == nil {
		return m.others(), describeWait("any rank", verb, t.op.Tag)
	}
	late, why := m.network.Behind(peer.rank)
	return late, describeWait(ranks.List([]int{peer.rank}), verb, t.op.Tag) + " (" + why + ")"
}

// Close ends every transfer with the communicator's failure, and drops the messages that no receive has taken.
func (m *Matcher) Close(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(cause)
	m.closed, m.arrived, m.peers, m.active = true, nil, make([]*peer, len(m.peers)), nil
}
