package lccl

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/pace"
	"lccl/backends/lccl/internal/tcp"
	"lccl/internal/poll"
	"lccl/internal/ranks"
)

// A remote is the part of a communicator that deals with other hosts.
type remote struct {
	comm                  *communicator
	node                  *tcp.Node
	waiter, messageWaiter *tcp.Waiter
	manner                pace.Manner
	wire                  wire

	// alone is the placement for a reduction that cannot be done host by host. It is made when needed.
	alone *placement
	// scratch is reused by each collective.
	scratch [2][]byte
	// progress is what this rank tells one that asks; see rollcall.go.
	progress atomic.Pointer[progress]
}

func newRemote(c *communicator, node *tcp.Node) (r *remote, err error) {
	r = &remote{comm: c, node: node}
	for rank, incarnation := range c.clique.Incarnations {
		r.manner.Goroutines = r.manner.Goroutines || rank != c.rank && incarnation == c.clique.Incarnations[c.rank]
	}
	if r.waiter, err = tcp.NewWaiter(); err != nil {
		return nil, err
	}
	if r.messageWaiter, err = tcp.NewWaiter(); err != nil {
		r.waiter.Close()
		return nil, err
	}
	r.wire = wire{remote: r, lines: map[int]*line{}}
	r.progress.Store(new(progress))
	return r, nil
}

func (r *remote) addresses() []netip.AddrPort {
	if r == nil {
		return nil
	}
	return r.node.Addresses()
}

// awaitNeighbors returns once this rank's death would be noticed.
func (r *remote) awaitNeighbors(ctx context.Context) error {
	health := &r.comm.health
	err := poll.Until(ctx, func() (bool, error) { return len(r.node.Unwatched()) == 0, health.err() })
	if late := r.node.Unwatched(); err != nil && ctx.Err() != nil {
		return health.fail(connecting.GivenUp(ctx, late, ranks.List(late)))
	}
	return err
}

// announce tells the other hosts of a failure, or with no report that this rank is leaving.
func (r *remote) announce(report []byte) {
	if report != nil {
		r.node.Report(report)
	} else {
		r.node.Leave()
	}
}

// close frees all but the node's port, which is the station's.
func (r *remote) close() {
	r.node.Disconnect()
	r.waiter.Close()
	r.messageWaiter.Close()
}

// Changed implements [tcp.Handler].
func (r *remote) Changed(purpose tcp.Purpose) {
	if purpose == tcp.Messages {
		r.comm.bus.Ring(r.comm.host.me)
	} else {
		r.waiter.Wake()
	}
}

// Failed implements [tcp.Handler].
func (r *remote) Failed(cause error) { _ = r.comm.health.fail(cause) }

// Reported implements [tcp.Handler].
func (r *remote) Reported(report []byte) { _ = r.comm.health.record(nil, report) }

// Serve implements [tcp.Handler].
func (r *remote) Serve(peer int, conn tcp.Conn) { r.comm.windows.Serve(peer, conn) }

// borrow returns size bytes of one of the scratch areas, as a buffer of dtype.
func (r *remote) borrow(area, size int, dtype backends.DType) backends.Buffer {
	r.scratch[area] = slices.Grow(r.scratch[area][:0], size)[:size]
	b, _ := backends.Bytes(r.scratch[area], dtype) // sizes are those of whole elements
	return b
}
