package lccl

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/clock"
	"lccl/internal/poll"
	"lccl/internal/ranks"
	"lccl/internal/scratch"
)

// A remote is the part of a communicator that deals with other hosts.
type remote struct {
	comm                  *communicator
	node                  *tcp.Node
	waiter, messageWaiter *tcp.Waiter
	manner                spin.Manner
	wire                  wire

	// alone is the placement for a reduction that cannot be done host by host. It is made when needed.
	alone *placement
	// Each collective reuses these areas: small for what rides along with its agreement, and large for the rest.
	small, large [2][]byte
	// collectiveFailed is set once one has, which may leave some of its data in the links.
	collectiveFailed atomic.Bool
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

// awaitWatching returns once this rank would notice the death of those that it is to watch.
func (r *remote) awaitWatching(ctx context.Context) error {
	health := &r.comm.health
	err := poll.Until(ctx, func() (bool, error) {
		late := r.node.Unwatched()
		r.progress.Store(&progress{WaitingFor: late})
		return len(late) == 0, health.probe(clock.Now())
	})
	if late := r.node.Unwatched(); err != nil && ctx.Err() != nil {
		return health.fail(connecting.GivenUp(ctx, late, ranks.List(late)))
	} else if err != nil {
		return health.fail(err)
	}
	return nil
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
	for _, area := range r.large {
		scratch.Release(area)
	}
	r.small, r.large, r.wire = [2][]byte{}, [2][]byte{}, wire{}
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
func (r *remote) Failed(cause error) {
	if !errors.Is(cause, backends.ErrDied) {
		_ = r.comm.health.check() // a death on this host is the better cause
	}
	_ = r.comm.health.fail(cause)
}

// Reported implements [tcp.Handler].
func (r *remote) Reported(report []byte) { _ = r.comm.health.record(nil, report) }

// Serve implements [tcp.Handler].
func (r *remote) Serve(peer int, conn tcp.Conn) { r.comm.windows.Serve(peer, conn) }

// Drain implements [tcp.Handler].
func (r *remote) Drain(peer int) bool { return r.comm.messages.Drain(peer) }

// borrow returns size bytes of one of the small areas, as a buffer of dtype.
func (r *remote) borrow(area, size int, dtype backends.DType) backends.Buffer {
	r.small[area] = slices.Grow(r.small[area][:0], size)[:size]
	b, _ := backends.Bytes(r.small[area], dtype) // sizes are those of whole elements
	return b
}

// borrowLarge is borrow for the large areas, which the kernel may refuse. What the area held before must be out of use.
func (r *remote) borrowLarge(area, size int, dtype backends.DType) (backends.Buffer, error) {
	if size > len(r.large[area]) {
		scratch.Release(r.large[area])
		var err error
		if r.large[area], err = scratch.Take[byte](size); err != nil {
			return backends.Buffer{}, r.comm.blamingSelf("run the operation", err)
		}
	}
	return backends.Bytes(r.large[area][:size], dtype)
}
