package network

import (
	"context"
	"net/netip"
	"time"

	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/transport/eventfd"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/poll"
	"lccl/internal/ranks"
)

// New returns a Network. If it has a Node, that is not in use until Start.
func New(c Config) (n *Network, err error) {
	if n = (&Network{Config: c}); c.Node == nil {
		return n, nil
	}
	for rank, incarnation := range c.Clique.Incarnations {
		n.manner.Goroutines = n.manner.Goroutines || rank != c.Rank && incarnation == c.Clique.Incarnations[c.Rank]
	}
	if n.Endpoint, err = tcp.NewEndpoint(c.Node, n.manner, n.Probe, membership.ProbeEvery); err != nil {
		return nil, err
	}
	event, err := eventfd.New()
	if err != nil {
		n.Endpoint.Close()
		return nil, err
	}
	n.use(&sockets{network: n, event: event})
	size := c.Placement.Size()
	silence := membership.Silence{Limit: c.Node.Silence, EvenIfIdle: c.Node.SilenceSet}
	n.Watcher = membership.NewWatcher(c.Rank, size, c.Placement.WatchLists(c.Rank), silence, caller{c.Node}, events{n})
	n.Progress = membership.NewProgress(c.Rank, size, n.Watcher.Ask)
	return n, nil
}

// Start gives the Node every rank's addresses.
func (n *Network) Start(addresses [][]netip.AddrPort, s Services) {
	n.Node.Start(addresses, handler{events{n}, n.Watcher, s})
	n.Watcher.Start()
}

// AwaitWatching returns once this rank would notice the death of those on other hosts that it is to watch.
func (n *Network) AwaitWatching(ctx context.Context) error {
	if n.Node == nil {
		return nil
	}
	// A call that cannot get through ends the wait a little early, so that the other ranks hear why before they time out.
	deadline, limited := ctx.Deadline()
	giveUp := deadline.Add(-min(time.Until(deadline)/5, time.Second))
	err := poll.Until(ctx, func() (bool, error) {
		late := n.Watcher.Unwatched()
		n.Progress.Note(0, fingerprint.Fingerprint{}, late)
		for _, peer := range late {
			if limited && time.Now().After(giveUp) {
				if why := n.Node.Unreached(peer); why != nil {
					return false, n.Watcher.CannotReach(peer, why)
				}
			}
		}
		return len(late) == 0, n.Probe()
	})
	if late := n.Watcher.Unwatched(); err != nil && ctx.Err() != nil {
		return n.Fail(connecting.GivenUp(ctx, late, ranks.List(late)))
	} else if err != nil {
		return n.Fail(err)
	}
	return nil
}
