package lccl

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/p2p"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/workers"
	"lccl/internal/clock"
)

// A communicator is one rank of a clique.
type communicator struct {
	clique    backends.Clique
	rank      int
	placement *placement
	settings  settings
	health    health
	bus       *shm.Member

	host       *lockstep
	remote     *remote // nil if all ranks are on this host
	messages   *p2p.Matcher
	windows    *windows
	sparse     *sparseExecution // the one that is running, whose memory Close frees if it never ends
	splits     int              // how many times the clique has been split
	succession succession
	closing    sync.Once
}

// newCommunicator takes over b's bus and node, unless it fails.
func newCommunicator(b *builder, contacts [][]netip.AddrPort) (_ *communicator, err error) {
	c := &communicator{clique: b.clique, rank: b.rank, placement: b.placement, settings: b.settings, bus: b.bus}
	neighbors := b.placement.neighbors(b.rank)
	c.health = health{rank: b.rank, size: b.size(), names: neighbors, bus: b.bus}
	c.host = newLockstep(b.bus, &c.health, b.tuning, neighbors, b.placement.local[b.rank])
	c.host.stripesFor = func() int { return 1 + b.tuning.idleCores(c) }
	c.messages = p2p.New(&network{communicator: c}, b.rank, b.size(), b.tuning.limits(b.size()))
	c.windows = newWindows(c)
	c.health.stopWindows, c.host.symmetric = c.windows.Stop, c.windows.Locate
	own := newShrinkListener(b.rank, b.size())
	c.succession.shrinkListeners = []*shrinkListener{own}
	c.succession.closing, c.succession.stop = context.WithCancelCause(context.Background())
	if b.node != nil {
		if c.remote, err = newRemote(c, b.node); err != nil {
			return nil, err
		}
		c.health.remote = c.remote
		own.stopListening = b.node.Close
		b.node.Start(contacts, b.placement.watchLists(b.rank), c.remote, own.acceptor.Answer)
	}
	return c, nil
}

// idleCores returns this rank's share of the cores that have nothing to do just now.
func (c *communicator) idleCores() int {
	cores, n := min(c.bus.HostCores, workers.Quota()), c.host.n
	spare := min(c.settings.helpers, c.bus.OwnCores-1, cores/n-1)
	if spare <= 0 {
		return 0
	}
	// The host's ranks have come, or soon will. Others' helpers may be among the busy already.
	return min(spare, max(cores-max(workers.Busy(), n), 0))
}

func (c *communicator) Rank() int { return c.rank }
func (c *communicator) Size() int { return len(c.clique.Incarnations) }

// isLocal reports whether peer shares memory with this rank.
func (c *communicator) isLocal(peer int) bool {
	return c.placement.host[peer] == c.placement.host[c.rank]
}

func (c *communicator) Start(op *backends.Op) (backends.Execution, error) {
	// A message that has arrived can be received whatever has become of the other ranks.
	if err := c.health.err(); err != nil && (op.Kind != backends.Recv || errors.Is(err, backends.ErrClosed)) {
		return nil, err
	}
	switch op.Kind {
	case backends.Send:
		// Ranks that exchange messages may never have to wait, and must learn of a death all the same.
		if err := c.health.probe(clock.Now()); err != nil {
			return nil, c.health.fail(err)
		}
		return c.messages.Start(op)
	case backends.Recv:
		return c.messages.Start(op)
	case backends.Put, backends.Get, backends.Signal, backends.WaitSignal, backends.Fence, backends.Quiet:
		return c.windows.Start(op)
	case backends.SparseAllReduce:
		return c.startSparse(op)
	default:
		terms, counts := fingerprintOf(op)
		return c.startCollective(op, terms, counts)
	}
}

func (c *communicator) startCollective(op *backends.Op, terms fingerprint, counts []int) (backends.Execution, error) {
	if c.remote != nil {
		return c.remote.start(op, terms), nil
	}
	if err := c.host.begin(op, terms, counts); err != nil {
		return nil, c.health.fail(err)
	}
	return (*hostExecution)(c.host), nil
}

// A hostExecution is a collective whose ranks are all on this host.
type hostExecution lockstep

func (e *hostExecution) Advance(patience time.Duration) (bool, error) {
	p := spin.For(patience, e.op.Unattended)
	done, err := (*lockstep)(e).advance(&p)
	if err != nil {
		err = e.health.fail(err)
	}
	return done, err
}

func (e *hostExecution) Awaited() ([]int, string) { return (*lockstep)(e).awaited() }

// blamingSelf lays a fault that names no rank at this one, which cannot do what is given.
func (c *communicator) blamingSelf(what string, err error) error {
	if fault, ok := errors.AsType[*backends.Fault](err); ok && len(fault.Ranks) == 0 {
		return backends.Faultf(fault.Class, []int{c.rank}, "rank %d cannot %s: %s", c.rank, what, fault.Detail)
	}
	return err
}

func (c *communicator) Abort(cause error) {
	if cause == nil {
		cause = backends.ErrAborted
	}
	_ = c.health.fail(cause)
}

func (c *communicator) Err() error { return c.health.check() }

func (c *communicator) Close() error {
	c.closing.Do(func() {
		// Once a failure is recorded, nothing but a running operation touches the bus.
		left := backends.Faultf(backends.ErrClosed, nil, "rank %d has left the group", c.rank)
		c.succession.end(left)
		cause := c.health.fail(left)
		c.messages.Close(cause)
		c.windows.close()
		if !errors.Is(cause, backends.ErrClosed) {
			c.bus.Leave()
		}
		if c.remote != nil {
			c.remote.close()
		}
		c.host.close()
		if c.sparse != nil {
			c.sparse.release()
		}
		c.bus.Close()
		for _, s := range c.succession.shrinkListeners {
			s.release()
		}
		// A successor's shrinkListener keeps this communicator in memory, which must not keep its own forebears.
		c.succession.shrinkListeners = nil
	})
	return nil
}
