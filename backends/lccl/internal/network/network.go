package network

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/clock"
)

// Config is what a Network is made of.
type Config struct {
	Clique    backends.Clique
	Rank      int
	Placement *topology.Placement
	Health    *membership.Health
	Bus       *shm.Member
	// Node is nil if all ranks are on this host.
	Node *tcp.Node
	// LastReached describes a late rank of this host, by its number there.
	LastReached func(local int) string
}

// A Network is one rank's links to all the others.
type Network struct {
	Config
	// These are nil if all ranks are on this host. The Endpoint is for collectives.
	Endpoint *tcp.Endpoint
	Watcher  *membership.Watcher
	Progress *membership.Progress

	manner  spin.Manner
	current atomic.Pointer[carrier] // nil if all ranks are on this host
	warned  sync.Map                // by host, when its silence was last worth a warning
}

// IsLocal reports whether peer shares memory with this rank.
func (n *Network) IsLocal(peer int) bool { return n.Placement.SameHost(peer, n.Rank) }

// Addresses returns where this rank listens.
func (n *Network) Addresses() []netip.AddrPort {
	if n.Node == nil {
		return nil
	}
	return n.Node.Addresses()
}

// Announce tells the other hosts of a failure, or with no report that this rank is leaving.
func (n *Network) Announce(report []byte) {
	switch {
	case n.Node == nil:
	case report != nil:
		n.Watcher.Report(report)
	default:
		n.carrier().leave()
		n.Watcher.Leave() // first, so that the goodbye explains the end of the links
		n.Node.Leave()
	}
}

// Wake makes a collective that is waiting for other hosts look at the Health.
func (n *Network) Wake() {
	if n.Node != nil {
		n.carrier().wake()
	}
}

// Close frees all but the Node's port, at which survivors may still call.
func (n *Network) Close() {
	if n.Node != nil {
		n.Announce(nil)
		n.Watcher.Close()
		n.carrier().close()
	}
}

// Nudge implements [p2p.Network].
func (n *Network) Nudge() { n.Bus.Ring(n.Placement.Local[n.Rank]) }

// Fail implements [p2p.Network].
func (n *Network) Fail(cause error) error { return n.Health.Fail(cause) }

// Probe implements [p2p.Network].
func (n *Network) Probe() error { return n.Health.Probe(clock.Now()) }

func (n *Network) carrier() carrier { return *n.current.Load() }
func (n *Network) use(c carrier)    { n.current.Store(&c) }

func (n *Network) awaitBell(mark uint32, p *spin.Patience) (brief bool) {
	if brief = n.Bus.PollBell(mark, p); !brief {
		n.Bus.SleepOnBell(mark, membership.Nap(p))
	}
	return brief
}
