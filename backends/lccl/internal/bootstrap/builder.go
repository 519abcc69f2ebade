package bootstrap

import (
	"context"
	"errors"
	"net/netip"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/backends/lccl/internal/tuning"
	"lccl/internal/poll"
	"lccl/internal/ranks"
)

// A Builder holds the parts of one rank's communicator while it is connected.
type Builder struct {
	Tuning   *tuning.Table
	Clique   backends.Clique
	Rank     int
	Settings settings.Settings

	// These are set by Meet, or by Listen and Attach. Whoever takes over Bus or Node sets it to nil.
	Placement *topology.Placement
	Bus       *shm.Member
	Node      *tcp.Node          // nil if all ranks are on one host
	Addresses [][]netip.AddrPort // each rank's, if there is a Node

	secret         auth.Secret
	oneMachine     bool
	provider       *shm.Provider
	storeAddresses []netip.Addr
	// These are a child's: its parent's port, if that has one, and the parent's numbers for its ranks.
	parent  *session.Port
	members []int
}

// New returns a Builder, which must be discarded.
func New(t *tuning.Table, clique backends.Clique, rank int, s settings.Settings) *Builder {
	return &Builder{Tuning: t, Clique: clique, Rank: rank, Settings: s, secret: auth.NewSecret(clique.ID, s.Passphrase)}
}

// Discard frees whatever no communicator has taken over.
func (b *Builder) Discard() {
	if b.provider != nil {
		b.provider.Close()
	}
	if b.Node != nil {
		b.Node.Close()
	}
	if b.Bus != nil {
		b.Bus.Leave()
		b.Bus.Close()
	}
	b.provider, b.Node, b.Bus = nil, nil, nil
}

// Attach gets the memory of a host whose ranks are known to share it, as those of a child are.
func (b *Builder) Attach(ctx context.Context) error {
	leader := b.Placement.Neighbors(b.Rank)[:1]
	if leader[0] == b.Rank {
		return b.offer()
	}
	err := b.join(ctx, func() bool { return true })
	if err != nil && ctx.Err() != nil {
		return connecting.GivenUp(ctx, leader, ranks.List(leader))
	}
	return err
}

// offer makes the memory of the host that this rank leads.
func (b *Builder) offer() (err error) {
	n := len(b.Placement.Neighbors(b.Rank))
	if n == 1 {
		b.Bus, err = shm.Solo(b.Tuning.Geometry(n))
		return err
	}
	if b.provider, err = shm.NewProvider(b.secret, b.Rank); err != nil {
		return err
	}
	if b.Bus, err = b.provider.Host(b.Tuning.Geometry(n)); err != nil {
		b.provider.Close() // or the others would wait at it
	}
	return err
}

// join gets the memory that the host's leader offers. It asks again for as long as that may be yet to come.
func (b *Builder) join(ctx context.Context, isEarly func() bool) error {
	neighbors := b.Placement.Neighbors(b.Rank)
	return poll.Until(ctx, func() (done bool, err error) {
		early := isEarly()
		b.Bus, err = shm.Join(ctx, b.secret, neighbors[0], b.Tuning.Geometry(len(neighbors)), b.Placement.Local[b.Rank])
		if early && errors.Is(err, shm.ErrNoProvider) {
			return false, nil
		}
		return true, err
	})
}
