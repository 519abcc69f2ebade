package lccl

import (
	"math/bits"
	"sync"
	"time"

	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/clock"
)

// A network is a communicator as a [p2p.Network]. Everything but a socket rings this rank's bell.
type network struct {
	*communicator
	links []*tcp.Link // scratch for the driver
}

func (n *network) Link(peer int) stream.Link {
	if n.isLocal(peer) {
		return n.bus.Pipe(n.placement.local[peer])
	}
	return n.remote.node.Link(peer, tcp.Messages)
}

func (n *network) Left(peer int) bool {
	if n.isLocal(peer) {
		return n.bus.Left(n.placement.local[peer])
	}
	return n.remote.node.Left(peer, tcp.Messages)
}

func (n *network) Callers(visit func(peer int)) {
	for set := n.bus.Senders(); set != 0; set &= set - 1 {
		if r := bits.TrailingZeros64(set); r < n.host.n {
			visit(n.host.names[r])
		}
	}
	for _, link := range n.remoteLinks() {
		visit(link.Peer())
	}
}

func (n *network) remoteLinks() []*tcp.Link {
	if n.remote != nil {
		n.links = n.remote.node.Links(n.links[:0], tcp.Messages)
	}
	return n.links
}

func (n *network) Behind(peer int) ([]int, string) {
	if n.remote != nil {
		return n.remote.behind(peer)
	}
	return []int{peer}, n.host.lastReached(peer)
}

func (n *network) Mark() uint32           { return n.bus.Bell() }
func (n *network) Nudge()                 { n.bus.Ring(n.host.me) }
func (n *network) Fail(cause error) error { return n.health.fail(cause) }
func (n *network) Err() error             { return n.health.err() }
func (n *network) Probe() error           { return n.health.probe(clock.Now()) }

func (n *network) Await(mark uint32, p *spin.Patience) bool {
	if links := n.remoteLinks(); len(links) > 0 {
		return n.awaitSockets(links, mark, p)
	}
	if n.bus.PollBell(mark, p) {
		return true
	}
	n.bus.SleepOnBell(mark, nap(p))
	return false
}

func (n *network) awaitSockets(links []*tcp.Link, mark uint32, p *spin.Patience) bool {
	sockets := n.remote.messageWaiter
	sockets.Watch(links)
	if n.remote.manner.Poll(p, func() bool { return n.bus.Bell() != mark || sockets.Wait(0) }) {
		return true
	}
	// No thread can sleep on a futex and on sockets at once, so a second one rings the bell for them.
	d := nap(p)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if sockets.Wait(d) {
			n.Nudge()
		}
	})
	n.bus.SleepOnBell(mark, d)
	sockets.Wake()
	watcher.Wait()
	return false
}

// nap returns how long to sleep before looking at the other ranks' health again.
func nap(p *spin.Patience) time.Duration { return min(max(p.Left(clock.Now()), 0), probeEvery) }
