package network

import (
	"io"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/ofi"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/backends/lccl/internal/transport/tcp"
)

// A fabric is the carrier over libfabric, and its node's [ofi.Handler].
//
// libfabric says nothing of a peer's fate. So a rank that waits long opens the TCP link that messages
// would have used. Nothing is written there, but it ends when the peer leaves, and shows a silent host.
type fabric struct {
	// carrier is the one on which the group has started.
	carrier
	node     *ofi.Node
	network  *Network
	endpoint *ofi.Endpoint
	hasSlept atomic.Bool // the last wait for messages was a long one
}

func (f *fabric) link(peer int) stream.Link { return f.node.Stream(peer, ofi.Messages) }
func (f *fabric) left(peer int) bool        { return f.Left(peer) }
func (f *fabric) leave()                    { f.node.Leave() }
func (f *fabric) traffic() []transport.Traffic {
	return append(f.carrier.traffic(), f.node.Traffic()...)
}

func (f *fabric) attend(peer int) {
	if f.hasSlept.Load() {
		f.Attend(peer)
	}
}

func (f *fabric) callers(visit func(peer int)) {
	f.node.Poll()
	for _, peer := range f.node.Correspondents() {
		visit(peer)
	}
}

func (f *fabric) wake() {
	f.carrier.wake()
	f.endpoint.Wake()
}

func (f *fabric) shortfalls(isNeeded func(peer int, tag transport.Tag) bool, waited time.Duration) []shortfall {
	all := f.carrier.shortfalls(isNeeded, waited)
	for _, s := range f.node.Undelivered() {
		if s.Channel < ofi.Messages && !isNeeded(s.Peer, transport.Tag(s.Channel)) {
			continue
		}
		if all = append(all, shortfall{peer: s.Peer, bytes: s.Bytes, lost: s.Lost}); !s.Lost && waited > drainAfter {
			f.Attend(s.Peer)
		}
	}
	return all
}

func (f *fabric) close() {
	f.node.Close()
	f.carrier.close()
}

func (f *fabric) Changed(channel ofi.Channel) {
	if channel == ofi.Messages {
		f.network.Nudge()
	} else {
		f.endpoint.Changed()
	}
}

func (f *fabric) Left(peer int) bool {
	return f.network.Watcher.HasLeft(peer) || f.network.Node.Left(peer, tcp.Messages)
}

func (f *fabric) Attend(peer int) {
	link := f.network.Node.Link(peer, tcp.Messages)
	_, _ = link.Read(make([]byte, 1)) // which is how it notices its end
	link.Attend()
}

func (f *fabric) IsWell() bool { return f.network.Health.IsWell() }

func (f *fabric) Broken(peer int, cause error) {
	switch n := f.network; {
	case peer == n.Rank:
		_ = n.Fail(backends.Faultf(backends.ErrSystem, []int{peer}, "rank %d cannot use libfabric any more: %v", peer, cause))
	case !n.Watcher.GivesUp(peer, io.EOF): // its death or departure would be the better cause
		_ = n.Fail(backends.Faultf(backends.ErrUnreachable, []int{peer},
			"rank %d cannot reach rank %d through libfabric's provider %s: %v", n.Rank, peer, f.node.Contact.Provider, cause))
	}
}

// await relies on the bell, as whoever takes a message from the provider rings it.
func (f *fabric) await(mark uint32, p *spin.Patience) (brief bool) {
	n := f.network
	brief = n.manner.Poll(p, func() bool { return n.Bus.Bell() != mark || f.node.Poll() && n.Bus.Bell() != mark })
	if f.hasSlept.Store(!brief); !brief {
		f.node.Sleep(membership.Nap(p), func(d time.Duration) { n.Bus.SleepOnBell(mark, d) })
	}
	return brief
}
