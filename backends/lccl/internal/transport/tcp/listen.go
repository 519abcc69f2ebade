package tcp

import (
	"context"
	"net/netip"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
)

// Listen returns a node that can be called at its Addresses.
func Listen(o session.Options) (*Node, error) {
	port, err := session.Listen(o)
	if err != nil {
		return nil, err
	}
	n := &Node{Port: port, connect: (*Link).connect, links: map[linkKey]*Link{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n, nil
}

// Start gives the node every rank's Addresses.
func (n *Node) Start(contacts [][]netip.AddrPort, handler Handler) {
	n.handler = handler
	n.Port.Start(contacts, n.answer, func(err error) {
		// The call may be for another group. A link that is waiting for one finds the shortage itself, when it knocks.
		if handler.ExpectsCalls() {
			handler.Failed(backends.Faultf(backends.ErrSystem, []int{n.Rank}, "rank %d cannot take a call: %v", n.Rank, err))
		}
	})
}

// answer takes over a call to this node.
func (n *Node) answer(peer int, number uint32, conn *session.Conn) {
	switch purpose := Purpose(number); {
	case purpose >= FirstService && purpose < knock:
		n.handler.Serve(peer, purpose, conn)
		return
	case n.ctx.Err() != nil || purpose.number() >= MaxLinks:
	case purpose.base() <= Windows && peer < n.Rank:
		// The link exists before the caller hears back, so that Left cannot overlook one on which it has written.
		l, _ := n.link(peer, purpose)
		if n.spawn(func() { l.answer(conn) }) {
			return
		}
	case purpose.base()^knock <= Windows && peer > n.Rank:
		l, _ := n.link(peer, purpose^knock)
		if n.spawn(func() { l.answerKnock(conn) }) {
			return
		}
	case purpose == drain:
		if conn.Accept() && n.spawn(func() { n.drainFor(peer, conn) }) {
			return
		}
	}
	_ = conn.Close()
}

// Leave makes no more connections, and lets peers read to the end of each link but a Pipe's,
// which may have more to write. It may be called at any time.
func (n *Node) Leave() {
	n.spawning.Lock()
	n.cancel()
	n.spawning.Unlock()
	for _, l := range n.allLinks() {
		if l.purpose.base() != Windows {
			l.finishWriting()
		}
	}
}

// lingerTime is how long Disconnect waits for peers to acknowledge what was written.
const lingerTime = 300 * time.Millisecond

// Close disconnects, and stops listening.
func (n *Node) Close() {
	n.Disconnect()
	n.Port.Close()
}

// Disconnect leaves, and frees everything but the port, which then answers only
// calls for services. No Link may be in use. It may be called again.
func (n *Node) Disconnect() {
	n.Leave()
	n.running.Wait()
	deadline := time.Now().Add(lingerTime)
	for _, l := range n.allLinks() {
		l.close(deadline)
	}
}
