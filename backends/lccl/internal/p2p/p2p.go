package p2p

import (
	"sync"

	"lccl/backends"
)

// Limits bound what a rank holds for messages that no receive has matched.
// All ranks have the same.
type Limits struct {
	// Eager is the largest message that may be sent before its receive starts.
	Eager int
	// Credit is the bytes of such messages that one rank may have at another.
	Credit int
	// Frame is the largest data frame. Grants pass between frames.
	Frame int
	// Uncached is the least message that a receive from this host writes past the caches.
	Uncached int
}

const (
	// eagerOverhead is charged for each eager message, so that empty ones are bounded too.
	eagerOverhead = 128
	// maxOffers bounds the unmatched offers of one rank at another. Its later sends queue.
	maxOffers = 1 << 16
)

// A Matcher is one rank's sends and receives.
type Matcher struct {
	network Network
	rank    int
	limits  Limits
	driver  chan struct{}  // holds a token while someone drives
	meet    func(rank int) // calls peer; it is made once, as it would be allocated for each use

	// mu guards all that follows, the peers, the transfers and their buffers.
	mu         sync.Mutex
	peers      []*peer         // by rank; nil until used
	active     []*peer         // those that have been used
	posted     index[transfer] // receives without a message
	arrived    index[message]  // messages without a receive
	lastPosted uint64
	wildcards  int // posted receives from any source
	pending    list[transfer]
	spare      []*transfer

	// Of the transfers that have a token, watched counts the pending ones, and ended has the rest.
	watched    int
	ended      list[transfer]
	background waiter // Move's

	failure    error
	failedTags map[int]bool // those of the receives that have failed
	held       map[int]int  // how many receives of each tag are held
	closed     bool
}

// New returns the Matcher of rank, among size ranks.
func New(network Network, rank, size int, limits Limits) *Matcher {
	m := &Matcher{
		network: network, rank: rank, limits: limits,
		driver:     make(chan struct{}, 1),
		peers:      make([]*peer, size),
		posted:     index[transfer]{},
		arrived:    index[message]{},
		held:       map[int]int{},
		failedTags: map[int]bool{},
	}
	m.meet = func(rank int) { m.peer(rank) }
	return m
}

// Start begins a send or a receive.
func (m *Matcher) Start(op *backends.Op) (backends.Execution, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failure != nil && (m.closed || op.Kind == backends.Send || m.failedTags[op.Tag]) {
		return nil, m.failure
	}
	t := m.newTransfer(op)
	news, err := m.begin(t)
	if err != nil {
		m.fail(err)
	}
	if news && len(m.driver) > 0 {
		m.network.Nudge()
	}
	return t, nil
}

// begin reports whether the driver must look at the links again. It mostly
// need not, and waking it would cost several times as much as the rest.
func (m *Matcher) begin(t *transfer) (news bool, err error) {
	if t.op.Peer == backends.AnySource {
		if err = m.post(t); err != nil || t.peer == nil {
			return m.wildcards == 1, err
		}
		_, err = t.peer.push()
		return true, err
	}
	p := m.peer(t.op.Peer)
	wasIdle, hadBacklog := p.transfers == 0, p.hasBacklog()
	if t.attach(p); t.op.Kind == backends.Send {
		p.unsent.push(&t.queued, t)
	} else if err = m.post(t); err != nil {
		return false, err
	}
	moved, err := p.push()
	return wasIdle && !t.done || hadBacklog && moved || !hadBacklog && p.hasBacklog(), err
}

func (m *Matcher) peer(rank int) *peer {
	if m.peers[rank] == nil {
		m.peers[rank] = newPeer(m, rank)
		m.active = append(m.active, m.peers[rank])
	}
	return m.peers[rank]
}

// fail ends every transfer. Afterwards nothing touches their buffers.
func (m *Matcher) fail(cause error) {
	m.failure = m.network.Fail(cause)
	for t := m.pending.oldest(); t != nil; t = m.pending.oldest() {
		if t.op.Kind == backends.Recv {
			m.failedTags[t.op.Tag] = true
		}
		t.posted = 0
		t.finish(m.failure)
	}
	clear(m.posted)
	m.wildcards = 0
	for _, p := range m.active {
		p.stop()
	}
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

// AwaitsAnySender reports whether a receive from any rank is waiting for its message.
func (m *Matcher) AwaitsAnySender() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.wildcards > 0
}

// Close ends every transfer with the communicator's failure, and drops the messages that no receive has taken.
func (m *Matcher) Close(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(cause)
	m.closed, m.arrived, m.peers, m.active = true, nil, make([]*peer, len(m.peers)), nil
}
