package lccl

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/poll"
	"lccl/internal/ranks"
	"lccl/store"
)

// A builder holds the parts of one rank's communicator while it is connected.
type builder struct {
	tuning   *tuning
	clique   backends.Clique
	rank     int
	settings settings
	secret   auth.Secret

	placement  *placement
	oneMachine bool
	provider   *shm.Provider
	bus        *shm.Member
	node       *tcp.Node
}

func newBuilder(t *tuning, clique backends.Clique, rank int, s settings) *builder {
	return &builder{tuning: t, clique: clique, rank: rank, settings: s, secret: auth.NewSecret(clique.ID, s.passphrase)}
}

func (b *builder) size() int { return len(b.clique.Incarnations) }

// discard frees whatever no communicator has taken over.
func (b *builder) discard() {
	if b.provider != nil {
		b.provider.Close()
	}
	if b.node != nil {
		b.node.Close()
	}
	if b.bus != nil {
		b.bus.Leave()
		b.bus.Close()
	}
	b.provider, b.node, b.bus = nil, nil, nil
}

// connect makes rank's communicator, and returns when all ranks have theirs.
func (e *engine) connect(
	ctx context.Context, clique backends.Clique, rank int, config backends.Config,
) (*communicator, error) {
	s, invalid := readSettings(config.Getenv)
	b := newBuilder(e.tuning, clique, rank, s)
	defer b.discard()
	if config.Store == nil || b.size() == 1 {
		if invalid != nil {
			return nil, invalid
		}
		if b.size() > shm.MaxRanks {
			return nil, backends.Faultf(backends.ErrInvalid, nil, "more than %d ranks need a store", shm.MaxRanks)
		}
		b.placement = together(b.size())
		if err := b.attachKnown(ctx); err != nil {
			return nil, err
		}
		return b.finish(ctx, nil)
	}

	// The first keys are the same in every version, so that ranks of different ones meet and can say so.
	prefix := fmt.Sprintf("engine1/%.12x/", auth.NewSecret(clique.ID, "").Derive("keys"))
	board := &noticeboard{store: store.WithPrefix(prefix, config.Store), rank: rank, size: b.size()}
	if invalid != nil {
		withdraw(ctx, board, invalid)
		return nil, invalid
	}
	if b.gatherOnOneHost(ctx) {
		return b.finish(ctx, nil)
	}
	err := b.findHosts(ctx, board)
	if err != nil {
		return nil, err
	}
	var contacts [][]netip.AddrPort
	if len(b.placement.hosts) > 1 {
		if contacts, err = b.shareAddresses(ctx, board); err != nil {
			return nil, err
		}
	}
	c, err := b.finish(ctx, contacts)
	if err == nil {
		board.tidy(ctx)
	}
	return c, err
}

// withdraw tells the other ranks, which have met this one, why they need not wait for it.
func withdraw(ctx context.Context, board *noticeboard, cause error) {
	ctx, cancel := context.WithTimeout(ctx, boardGrace)
	defer cancel()
	_, _ = collect(ctx, board, "identity", identity{Version: auth.Version, Failure: fmt.Sprintf("%.300s", cause)}) // the cause matters more
}

// gatherTime is several times what a hand-over takes. A clique of several hosts waits for that long in vain.
const gatherTime = 5 * time.Millisecond

// gatherOnOneHost reports whether all ranks have attached to one host's memory, without a word
// through the store. The ranks have only just met, so in the commonest case that is soon done.
func (b *builder) gatherOnOneHost(ctx context.Context) bool {
	if b.settings.transport == "tcp" || b.size() > shm.MaxRanks {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, gatherTime)
	defer cancel()
	usual := b.secret
	defer func() { b.secret = usual }()
	b.secret = auth.Secret(usual.Derive("one host", fmt.Append(nil, b.settings.identity()))) // only the alike find the provider
	b.placement = together(b.size())
	if b.attachKnown(ctx) == nil && b.bus.Gathered(ctx) {
		return true
	}
	b.discard()
	return false
}

// findHosts settles the placement and attaches to this host's memory. Ranks that
// seem to be on one host are so only if the hand-over of its memory works.
func (b *builder) findHosts(ctx context.Context, board *noticeboard) error {
	var trouble error
	if b.settings.transport != "tcp" {
		b.provider, trouble = shm.NewProvider(b.secret, b.rank)
	}
	identities, err := share(ctx, board, "identity", b.settings.identity())
	if err != nil {
		return err
	}
	if err := checkAlike(identities); err != nil {
		return err
	}
	b.oneMachine = !slices.ContainsFunc(identities, func(i identity) bool { return i.Machine != identities[0].Machine })
	b.placement = place(b.size(), func(rank int) string { return identities[rank].Host })
	if b.settings.transport == "tcp" {
		b.placement = apart(b.size())
	}
	if len(b.placement.hosts) < b.size() {
		if trouble == nil {
			arrive := board.excuse(ctx, handOverTopic, b.placement.neighbors(b.rank)[0])
			trouble = b.attach(ctx)
			arrive()
		}
		if err := b.confirmHosts(ctx, board, trouble); err != nil {
			return err
		}
	}
	if hosts := b.placement.hosts; b.settings.transport == "shm" && len(hosts) > 1 {
		return backends.Faultf(backends.ErrUnsupported, hosts[1][:1],
			"LCCL_TRANSPORT is shm, but rank %d cannot share memory with rank 0", hosts[1][0])
	}
	if b.bus == nil {
		return b.attach(ctx)
	}
	return nil
}

func checkAlike(identities []identity) error {
	for rank, other := range identities {
		if other.Version != auth.Version {
			return backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d runs another release of lccl, whose protocol is not this one's (%d): install the same on every host",
				rank, auth.Version)
		}
		if other.Failure != "" {
			return backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot start: %s", rank, other.Failure)
		}
	}
	first := identities[0]
	for rank, other := range identities {
		if other.Transport != first.Transport || other.TLS != first.TLS {
			return backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d has LCCL_TRANSPORT=%s and LCCL_TLS=%t, but rank 0 has %s and %t",
				rank, other.Transport, other.TLS, first.Transport, first.TLS)
		}
	}
	return nil
}

const handOverTopic = "hand-over"

// confirmHosts breaks up each host on which some rank had trouble attaching.
func (b *builder) confirmHosts(ctx context.Context, board *noticeboard, trouble error) error {
	var mine string
	if trouble != nil {
		mine = fmt.Sprintf("%.300s", trouble)
	}
	troubles, err := share(ctx, board, handOverTopic, mine)
	first := slices.IndexFunc(troubles, func(text string) bool { return text != "" })
	switch {
	case err != nil || first < 0:
		return err
	case b.settings.transport == "shm":
		return backends.Faultf(backends.ErrSystem, []int{first}, "LCCL_TRANSPORT is shm, but rank %d cannot share memory: %s",
			first, strings.TrimPrefix(troubles[first], backends.ErrSystem.Error()+": "))
	}
	planned := b.placement
	broken := func(rank int) bool {
		return slices.ContainsFunc(planned.neighbors(rank), func(r int) bool { return troubles[r] != "" })
	}
	b.placement = place(b.size(), func(rank int) int {
		if broken(rank) {
			return rank
		}
		return planned.neighbors(rank)[0]
	})
	if broken(b.rank) {
		b.settings.log("falling back to TCP", "rank", b.rank, "cause", trouble)
		b.discard()
	}
	return nil
}

// attach makes one attempt to get the memory of this rank's host.
func (b *builder) attach(ctx context.Context) (err error) {
	neighbors := b.placement.neighbors(b.rank)
	switch geometry := b.tuning.geometry(len(neighbors)); {
	case len(neighbors) == 1:
		b.bus, err = shm.Solo(geometry)
	case neighbors[0] == b.rank:
		if b.bus, err = b.provider.Host(geometry); err != nil {
			b.provider.Close() // or the others would wait at it
		}
	default:
		b.bus, err = shm.Join(ctx, b.secret, neighbors[0], geometry, b.placement.local[b.rank])
	}
	return err
}

// attachKnown is attach for ranks that are known to be on one host, whose leader may be late.
func (b *builder) attachKnown(ctx context.Context) (err error) {
	neighbors := b.placement.neighbors(b.rank)
	if len(neighbors) > 1 && neighbors[0] == b.rank {
		if b.provider, err = shm.NewProvider(b.secret, b.rank); err != nil {
			return err
		}
	}
	err = poll.Until(ctx, func() (bool, error) {
		if err := b.attach(ctx); !errors.Is(err, shm.ErrNoProvider) {
			return true, err
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		return connecting.GivenUp(ctx, neighbors[:1], ranks.List(neighbors[:1]))
	}
	return err
}

func (b *builder) listen() (err error) {
	b.node, err = tcp.Listen(tcp.Options{
		Secret: b.secret, Rank: b.rank, Size: b.size(),
		Interfaces: b.settings.interfaces, OneMachine: b.oneMachine, TLS: b.settings.tls, Silence: b.settings.silence,
	})
	return err
}

// A contact is where a rank listens, or else why it cannot, so that the others need not wait for it.
type contact struct {
	Addresses []netip.AddrPort
	Failure   string `json:",omitempty"`
}

func (b *builder) ownContact() (contact, error) {
	if err := b.listen(); err != nil {
		return contact{Failure: fmt.Sprintf("%.300s", err)}, err
	}
	return contact{Addresses: b.node.Addresses()}, nil
}

func (b *builder) shareAddresses(ctx context.Context, board *noticeboard) ([][]netip.AddrPort, error) {
	mine, failure := b.ownContact()
	contacts, err := share(ctx, board, "address", mine)
	if failure != nil {
		return nil, failure
	} else if err != nil {
		return nil, err
	}
	return addressesOf(contacts)
}

func addressesOf(contacts []contact) ([][]netip.AddrPort, error) {
	addresses := make([][]netip.AddrPort, len(contacts))
	for rank, c := range contacts {
		if len(c.Addresses) == 0 || len(c.Addresses) > tcp.MaxAddresses {
			return nil, backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot listen: %s", rank, c.Failure)
		}
		addresses[rank] = c.Addresses
	}
	return addresses, nil
}

// finish makes the communicator, and returns when all ranks have theirs.
func (b *builder) finish(ctx context.Context, contacts [][]netip.AddrPort) (*communicator, error) {
	c, err := newCommunicator(b, contacts)
	if err != nil {
		return nil, err
	}
	b.bus, b.node = nil, nil
	if c.remote != nil {
		err = c.remote.awaitWatching(ctx)
	}
	if err == nil {
		err = connecting.Run(ctx, c, &backends.Op{Kind: backends.Barrier})
	}
	b.discard() // the provider, which must close before the bus does
	if err != nil {
		_ = c.Close() // ours never fails
		return nil, err
	}
	c.bus.Settle()
	b.settings.log("connected", "rank", b.rank, "ranks", b.size(), "hosts", len(b.placement.hosts),
		"shares memory with", b.placement.neighbors(b.rank), "listens at", c.remote.addresses())
	return c, nil
}
