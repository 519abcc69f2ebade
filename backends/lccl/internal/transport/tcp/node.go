package tcp

import (
	"context"
	"crypto/tls"
	"io"
	"net/netip"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
)

// A Purpose keeps apart streams that must not wait for each other.
type Purpose uint32

// The purposes of a Link.
const (
	Collectives Purpose = iota
	Messages

	control // the connection carries news
	inquiry // the caller wants the Handler's Status
	shrink  // the caller is shrinking the clique
	access  // the caller uses this rank's windows
	drain   // the caller is leaving, and wants its messages read
	// knock, added to a Link's purpose, asks a lower rank to call back. As only
	// the lower rank of a pair makes their Link, there is never a second one.
	knock Purpose = 1 << 8
)

// MaxLinks bounds the links that a pair of ranks has for one purpose.
const MaxLinks = 256

// Numbered returns the purpose of another link for p, which is itself number 0.
func (p Purpose) Numbered(number int) Purpose { return p | Purpose(number)<<16 }

// base and number undo Numbered.
func (p Purpose) base() Purpose { return p & (1<<16 - 1) }
func (p Purpose) number() int   { return int(p >> 16) }

type linkKey struct {
	peer    int
	purpose Purpose
}

// Options are a node's settings.
type Options struct {
	Secret     auth.Secret
	Rank, Size int
	// Interfaces names the only interfaces to use, separated by commas. Empty means any.
	Interfaces string
	// OneMachine says that loopback reaches every rank.
	OneMachine bool
	TLS        bool
	// Silence is how long another host's kernel may fail to answer before the host
	// counts as cut off. The kernel answers for a rank that is busy or stopped.
	Silence time.Duration
}

// A Handler hears from a node, on any goroutine, until its Disconnect returns.
type Handler interface {
	// Changed says that a link for purpose has opened or ended, or a rank has left.
	Changed(purpose Purpose)
	// Failed says that a rank has died or cannot be reached, or that a resource has run out.
	Failed(cause error)
	// Reported passes on what some rank gave to Report.
	Reported(report []byte)
	// Status answers another rank's Ask.
	Status() []byte
	// Serve takes over a connection that peer made with Access. It does not block.
	Serve(peer int, conn Conn)
	// Drain reads some of what has come on peer's link for Messages, and reports whether there was any.
	Drain(peer int) bool
}

// A Node is one rank's end of all its connections.
type Node struct {
	Options
	ours    []interfaceAddress
	offered []netip.AddrPort
	servers []*auth.Server
	tls     *tls.Config // nil if connections are not encrypted

	ctx     context.Context // ends when the node leaves
	cancel  context.CancelFunc
	running sync.WaitGroup
	started chan struct{} // closed once contacts and handler are set

	contacts   [][]netip.AddrPort
	watchLists [][]int
	handler    Handler
	shrinking  func(peer int, conn io.ReadWriteCloser)
	knocking   sync.Mutex

	mu         sync.Mutex
	links      map[linkKey]*Link
	fates      []fate           // by rank
	leftOutBy  map[int]bool     // the ranks that have called LeaveOut on this one
	leavesOut  map[int]bool     // those on which this one has
	watchers   map[*session]int // the rank at the other end of each control connection that this one writes
	report     []byte
	superseded bool
}

// Listen returns a node that can be called at [Node.Addresses].
func Listen(o Options) (*Node, error) {
	n := &Node{
		Options: o, started: make(chan struct{}), fates: make([]fate, o.Size),
		leftOutBy: map[int]bool{}, leavesOut: map[int]bool{}, watchers: map[*session]int{}, links: map[linkKey]*Link{},
	}
	var err error
	if n.ours, err = localAddresses(); err != nil {
		return nil, err
	}
	chosen, only, err := choose(n.ours, o)
	if err != nil {
		return nil, err
	}
	if o.TLS {
		if n.tls, err = throwawayTLS(); err != nil {
			return nil, err
		}
	}
	listeners, offered, err := listen(chosen, only)
	if err != nil {
		return nil, err
	}
	n.offered = offered
	n.ctx, n.cancel = context.WithCancel(context.Background())
	for _, listener := range listeners {
		n.servers = append(n.servers, auth.Open(listener, n.answer))
	}
	return n, nil
}

// Addresses returns what the other ranks need in order to call this one.
func (n *Node) Addresses() []netip.AddrPort { return n.offered }

// Start gives the node every rank's Addresses. Of each of watchLists, it watches the first rank that has not left.
// Shrinking takes over each call that comes from another rank's CallToShrink, until Close, which waits for it.
func (n *Node) Start(contacts [][]netip.AddrPort, watchLists [][]int, handler Handler, shrinking func(int, io.ReadWriteCloser)) {
	n.contacts, n.watchLists, n.handler, n.shrinking = contacts, watchLists, handler, shrinking
	for _, list := range watchLists {
		n.fates[list[0]] = calling
	}
	close(n.started)
	for _, server := range n.servers {
		server.OnStarved(func(err error) {
			handler.Failed(backends.Faultf(backends.ErrSystem, []int{n.Rank}, "rank %d cannot take a call: %v", n.Rank, err))
		})
	}
	for _, list := range watchLists {
		n.spawn(func() { n.watchInTurn(list) })
	}
}

// spawn runs f on a goroutine that Disconnect waits for, unless the node has left. It reports which.
func (n *Node) spawn(f func()) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() == nil {
		n.running.Go(f)
	}
	return n.ctx.Err() == nil
}

// Link returns the stream to peer for purpose, and starts to connect it if this is the first call.
func (n *Node) Link(peer int, purpose Purpose) *Link {
	l, isNew := n.link(peer, purpose)
	if isNew {
		n.spawn(func() { n.connect(l) })
	}
	return l
}

func (n *Node) link(peer int, purpose Purpose) (l *Link, isNew bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l = n.links[linkKey{peer, purpose}]; l != nil {
		return l, false
	}
	l = &Link{node: n, peer: peer, purpose: purpose, opened: make(chan struct{})}
	n.links[linkKey{peer, purpose}] = l
	return l, true
}

// turns bounds the encrypted links that this process is connecting. Thousands of TLS
// handshakes at once would share the processors until all had run out of time.
var turns = make(chan struct{}, 32)

// turnTime is the longest that a call keeps its turn, so that a paused rank holds up no other.
const turnTime = time.Second

// takeTurn waits for a turn, or until the node leaves.
func (n *Node) takeTurn() (done func()) {
	if n.tls == nil { // a plain handshake is cheap, and taking turns only slows it
		return func() {}
	}
	select {
	case turns <- struct{}{}:
	case <-n.ctx.Done():
		return func() {}
	}
	timer := time.AfterFunc(turnTime, func() { <-turns })
	return func() {
		if timer.Stop() {
			<-turns
		}
	}
}

// knockEvery is how long a rank waits to be called back. The other may have left before it could.
const knockEvery = 2 * time.Second

func (n *Node) connect(l *Link) {
	if n.Rank <= l.peer {
		defer n.takeTurn()()
		if s, err := n.call(n.ctx, l.peer, l.purpose); err != nil {
			l.end(err)
		} else {
			l.open(s)
		}
		return
	}
	for n.knockFor(l) {
		select {
		case <-n.ctx.Done():
			return
		case <-l.opened:
			return
		case <-time.After(knockEvery):
		}
	}
}

// knockFor asks l's peer to call, unless it has, and reports whether it now should.
func (n *Node) knockFor(l *Link) bool {
	// In a collective the peer calls unasked, so a knock only finds out whether it has gone.
	// One at a time is enough for that, and spares a large job a second handshake for each link.
	if l.purpose == Collectives {
		n.knocking.Lock()
		defer n.knocking.Unlock()
	}
	defer n.takeTurn()()
	if l.socket.Load() != nil || n.ctx.Err() != nil {
		return false
	}
	s, err := n.call(n.ctx, l.peer, l.purpose+knock)
	if err != nil {
		l.end(err)
		return false
	}
	s.close()
	return true
}

// Links appends those that exist for purpose, whatever their numbers.
func (n *Node) Links(links []*Link, purpose Purpose) []*Link {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, l := range n.links {
		if l.purpose.base() == purpose {
			links = append(links, l)
		}
	}
	return links
}

// Leave tells the watchers that this rank is going in good order, and refuses
// new connections. Like Report, it may be called at any time.
func (n *Node) Leave() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() != nil {
		return
	}
	n.sayGoodbye()
	n.cancel()
	for _, l := range n.links {
		l.finishWriting()
	}
}

// lingerTime is how long Disconnect waits for peers to acknowledge what was written.
const lingerTime = 300 * time.Millisecond

// Close disconnects, and stops listening.
func (n *Node) Close() {
	n.Disconnect()
	for _, server := range n.servers {
		server.Close()
	}
}

// Disconnect leaves, and frees everything but the port, which then answers only
// [Node.CallToShrink]. No Link may be in use. It may be called again.
func (n *Node) Disconnect() {
	n.Leave()
	n.running.Wait()
	deadline := time.Now().Add(lingerTime)
	for _, l := range n.Links(n.Links(nil, Collectives), Messages) {
		l.close(deadline)
	}
}

// Left reports whether peer has left, and all that it wrote for purpose can be read.
func (n *Node) Left(peer int, purpose Purpose) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l := n.links[linkKey{peer, purpose}]; l != nil {
		return l.Ended()
	}
	return n.fates[peer] == left || n.fates[peer] == absent
}
