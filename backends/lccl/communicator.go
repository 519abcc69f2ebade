package lccl

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/composite"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/interhost"
	"lccl/backends/lccl/internal/intrahost"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/network"
	"lccl/backends/lccl/internal/p2p"
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/tuning"
	"lccl/internal/clock"
	"lccl/internal/fastpath"
	"lccl/internal/status"
	"lccl/internal/trace"
)

// A communicator is one rank of a clique.
type communicator struct {
	tuning    *tuning.Table
	clique    backends.Clique
	rank      int
	placement *topology.Placement
	settings  settings.Settings
	health    *membership.Health
	bus       *shm.Member
	network   *network.Network

	onHost      *intrahost.Lockstep
	acrossHosts *interhost.Executor // nil if all ranks are on this host
	composites  composite.Runner
	messages    *p2p.Matcher
	windows     *windows

	connected atomic.Bool
	splits    int // how many times the clique has been split
	// gathering is held for reading while the members of a subgroup use the messages.
	gathering  sync.RWMutex
	succession succession
	closing    sync.Once
}

func (c *communicator) Rank() int { return c.rank }
func (c *communicator) Size() int { return len(c.clique.Incarnations) }

func (c *communicator) Start(op *backends.Op) (backends.Execution, error) {
	// A message that has arrived can be received whatever has become of the other ranks.
	if err := c.health.Err(); err != nil && (op.Kind != backends.Recv || errors.Is(err, backends.ErrClosed)) {
		return nil, err
	}
	if op.Kind.Traits().Window {
		return c.windows.Start(op)
	}
	switch op.Kind {
	case backends.Send:
		// Ranks that exchange messages may never have to wait, and must learn of a death all the same.
		if err := c.Probe(); err != nil {
			return nil, err
		}
		return c.messages.Start(op)
	case backends.Recv:
		return c.messages.Start(op)
	case backends.SparseAllReduce:
		return c.composites.SparseAllReduce(op)
	default:
		terms, counts := fingerprint.Of(op)
		return c.startCollective(op, terms, counts)
	}
}

func (c *communicator) startCollective(op *backends.Op, terms fingerprint.Fingerprint, counts []int) (backends.Execution, error) {
	if c.acrossHosts != nil {
		return c.acrossHosts.Begin(op, terms), nil
	}
	if err := c.onHost.Begin(op, terms, counts); err != nil {
		return nil, c.health.Fail(err)
	}
	return c.onHost, nil
}

// Overlaps implements [backends.Overlapper]. One host has no idle wire for a later collective to use.
func (c *communicator) Overlaps(op *backends.Op) bool {
	return c.acrossHosts != nil && op.Kind != backends.SparseAllReduce
}

// Rewind implements [backends.Overlapper].
func (c *communicator) Rewind() {
	if c.acrossHosts != nil {
		c.acrossHosts.Rewind()
	}
}

// FastPath implements [fastpath.Provider].
func (c *communicator) FastPath() fastpath.Path { return &fastPath{c.onHost, c.messages} }

type fastPath struct {
	*intrahost.Lockstep
	*p2p.Matcher
}

// WatchMessage is [p2p.Matcher.Watch].
func (c *communicator) WatchMessage(e backends.Execution, token any) { c.messages.Watch(e, token) }

// MoveMessages is [p2p.Matcher.Move].
func (c *communicator) MoveMessages(patience time.Duration) []any { return c.messages.Move(patience) }

// Compare starts a collective that moves no data, and fails as op would if the ranks disagreed on it.
func (c *communicator) Compare(op *backends.Op) (backends.Execution, error) {
	return c.composites.Compare(op)
}

// Flush implements [backends.Flusher].
func (c *communicator) Flush() backends.Execution {
	return c.network.Flush(network.Unfinished{
		Closed: func() error { return context.Cause(c.succession.closing) },
		Puts:   c.windows.Unconfirmed,
		Needed: c.acrossHosts.Needs,
	})
}

func (c *communicator) Abort(cause error) {
	if cause == nil {
		cause = backends.ErrAborted
	}
	_ = c.health.Fail(cause)
}

func (c *communicator) Err() error { return c.health.Check() }

// HasLeft reports whether rank is on this host, and has left in good order. It is not called during or after Close.
func (c *communicator) HasLeft(rank int) bool {
	return c.network.IsLocal(rank) && c.bus.Left(c.placement.Local[rank])
}

// Whereabouts returns a number for rank's host, and its process.
func (c *communicator) Whereabouts(rank int) (host int, process backends.Incarnation) {
	return c.placement.Host[rank], c.clique.Incarnations[rank]
}

// Probe is a cheap Err, which may be 0.1 s late to see a death. It is not called during or after Close.
func (c *communicator) Probe() error {
	if err := c.health.Probe(clock.Now()); err != nil {
		return c.health.Fail(err)
	}
	return nil
}

// Heard is Probe, but does not look for deaths.
func (c *communicator) Heard() error { return c.health.Err() }

// CallForStatus implements [status.Network].
func (c *communicator) CallForStatus(ctx context.Context, rank int) (net.Conn, *trace.Silence) {
	return c.network.CallForStatus(ctx, rank)
}

// Links implements [status.Network].
func (c *communicator) Links() []status.Link { return c.network.Links() }

func (c *communicator) barrier(ctx context.Context) error {
	return connecting.Run(ctx, c, &backends.Op{Kind: backends.Barrier})
}

func (c *communicator) neighbors() []int { return c.placement.Neighbors(c.rank) }

func (c *communicator) secret() auth.Secret {
	return auth.NewSecret(c.clique.ID, c.settings.Passphrase)
}
