package network

import (
	"sync"
	"time"

	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/eventfd"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/backends/lccl/internal/transport/stripe"
	"lccl/backends/lccl/internal/transport/tcp"
)

// sockets is the carrier over TCP, on which every group starts.
type sockets struct {
	network *Network
	event   *eventfd.Event
	streams sync.Map    // of messages, by peer
	links   []*tcp.Link // scratch for the goroutine that moves messages
}

func (s *sockets) link(peer int) stream.Link {
	link := s.network.Node.Stream(peer, tcp.Messages, 0, s.network.Endpoint.Limits)
	s.streams.Store(peer, link)
	return link
}

func (s *sockets) left(peer int) bool {
	if link, ok := s.streams.Load(peer); ok {
		return link.(stream.Conn).Ended()
	}
	return s.network.Node.Left(peer, tcp.Messages)
}

func (s *sockets) attend(peer int) {
	link, _ := s.streams.Load(peer)
	tcp.Attend(link.(*stripe.Stream))
}

func (s *sockets) callers(visit func(peer int)) {
	s.links = s.network.Node.Links(s.links[:0], tcp.Messages)
	for _, link := range s.links {
		visit(link.Peer())
	}
}

func (s *sockets) await(mark uint32, p *spin.Patience) bool {
	n := s.network
	if s.links = n.Node.Links(s.links[:0], tcp.Messages); len(s.links) == 0 {
		return n.awaitBell(mark, p)
	}
	tcp.Watch(s.event, s.links)
	if n.manner.Poll(p, func() bool { return n.Bus.Bell() != mark || s.event.Wait(0) }) {
		return true
	}
	// No thread can sleep on a futex and on sockets at once, so a second one rings the bell for them.
	d := membership.Nap(p)
	for _, link := range s.streams.Range {
		if link.(*stripe.Stream).Throttled() {
			d = min(d, stripe.RetryEvery)
		}
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if s.event.Wait(d) {
			n.Nudge()
		}
	})
	n.Bus.SleepOnBell(mark, d)
	s.event.Signal()
	watcher.Wait()
	return false
}

func (s *sockets) shortfalls(isNeeded func(peer int, tag transport.Tag) bool, waited time.Duration) (all []shortfall) {
	for _, purpose := range []tcp.Purpose{tcp.Messages, tcp.Collectives} {
		for _, link := range s.network.Node.Links(nil, purpose) {
			one := shortfall{peer: link.Peer(), bytes: link.Undelivered(), ended: link.Ended(), collective: purpose == tcp.Collectives}
			if one.bytes == 0 || s.network.Watcher.HasLeft(one.peer) || one.collective && !isNeeded(one.peer, transport.Tag(link.StreamNumber())) {
				continue
			}
			if all = append(all, one); one.ended {
				continue
			}
			if link.Attend(); !one.collective && waited > drainAfter {
				link.RequestDrain()
			}
		}
	}
	return all
}

func (s *sockets) traffic() []transport.Traffic { return s.network.Node.Traffic() }
func (s *sockets) wake()                        { s.network.Endpoint.Wake() }

// leave has nothing to wait for: a goodbye does not end a link, whose own end comes after its bytes.
func (s *sockets) leave() {}

func (s *sockets) close() {
	s.network.Node.Disconnect()
	s.network.Endpoint.Close()
	s.event.Close()
}
