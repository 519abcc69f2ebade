package bootstrap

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
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/backends/lccl/internal/tuning"
	"lccl/internal/poll"
	"lccl/internal/ranks"
	"lccl/store"
)

// A Builder holds the parts of one rank's communicator while it is connected.
type Builder struct {
	Tuning   *tuning.Table
	Clique   backends.Clique
	Rank     int
	Settings settings.Settings

	// These are set by Meet or Attach. Whoever takes over Bus or Node sets it to nil.
	Placement *topology.Placement
	Bus       *shm.Member
	Node      *tcp.Node          // nil if all ranks are on one host
	Addresses [][]netip.AddrPort // each rank's, if there is a Node

	secret     auth.Secret
	oneMachine bool
	provider   *shm.Provider
	shared     *exchange // nil unless the store has been used
}

// New returns a Builder, which must be discarded.
func New(t *tuning.Table, clique backends.Clique, rank int, s settings.Settings) *Builder {
	return &Builder{Tuning: t, Clique: clique, Rank: rank, Settings: s, secret: auth.NewSecret(clique.ID, s.Passphrase)}
}

func (b *Builder) size() int { return len(b.Clique.Incarnations) }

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

// Meet finds the other ranks, through s unless that is nil. Invalid, if not nil, is
// why this rank cannot go on: Meet tells the others, and returns it.
func (b *Builder) Meet(ctx context.Context, s store.Store, invalid error) error {
	if s == nil || b.size() == 1 {
		if invalid != nil {
			return invalid
		}
		if b.size() > shm.MaxRanks {
			return backends.Faultf(backends.ErrInvalid, nil, "more than %d ranks need a store", shm.MaxRanks)
		}
		b.Placement = topology.Together(b.size())
		return b.attachKnown(ctx)
	}

	// The first keys are the same in every version, so that ranks of different ones meet and can say so.
	prefix := fmt.Sprintf("engine1/%.12x/", auth.NewSecret(b.Clique.ID, "").Derive("keys"))
	shared := &exchange{store: store.WithPrefix(prefix, s), secret: b.secret, rank: b.Rank, size: b.size()}
	if invalid != nil {
		withdraw(ctx, shared, invalid)
		return invalid
	}
	if b.gatherOnOneHost(ctx) {
		return nil
	}
	b.shared = shared
	err := b.findHosts(ctx, shared)
	if err == nil && len(b.Placement.Hosts) > 1 {
		b.Addresses, err = b.shareAddresses(ctx, shared)
	}
	return err
}

// Tidy removes what Meet has left in the store. It is for when all ranks are connected.
func (b *Builder) Tidy(ctx context.Context) {
	if b.shared != nil {
		b.shared.tidy(ctx)
	}
}

// withdraw tells the other ranks, which have met this one, why they need not wait for it.
func withdraw(ctx context.Context, shared *exchange, cause error) {
	ctx, cancel := context.WithTimeout(ctx, storeGrace)
	defer cancel()
	_, _ = shared.collect(ctx, "identity", identity{Failure: fmt.Sprintf("%.300s", cause)}) // the cause matters more
}

// gatherTime is several times what a hand-over takes. A clique of several hosts waits for that long in vain.
const gatherTime = 5 * time.Millisecond

// gatherOnOneHost reports whether all ranks have attached to one host's memory, without a word
// through the store. The ranks have only just met, so in the commonest case that is soon done.
func (b *Builder) gatherOnOneHost(ctx context.Context) bool {
	if b.Settings.Transport == "tcp" || b.size() > shm.MaxRanks {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, gatherTime)
	defer cancel()
	usual := b.secret
	defer func() { b.secret = usual }()
	b.secret = auth.Secret(usual.Derive("one host", fmt.Append(nil, identityOf(b.Settings)))) // only the alike find the provider
	b.Placement = topology.Together(b.size())
	if b.attachKnown(ctx) == nil && b.Bus.Gathered(ctx) {
		return true
	}
	b.Discard()
	return false
}

// findHosts settles the placement and attaches to this host's memory. Ranks that
// seem to be on one host are so only if the hand-over of its memory works.
func (b *Builder) findHosts(ctx context.Context, shared *exchange) error {
	var trouble error
	if b.Settings.Transport != "tcp" {
		b.provider, trouble = shm.NewProvider(b.secret, b.Rank)
	}
	identities, err := share(ctx, shared, "identity", identityOf(b.Settings))
	if err != nil {
		return err
	}
	if err := checkAlike(identities); err != nil {
		return err
	}
	b.oneMachine = !slices.ContainsFunc(identities, func(i identity) bool { return i.Machine != identities[0].Machine })
	b.Placement = topology.Place(b.size(), func(rank int) string { return identities[rank].Host })
	if b.Settings.Transport == "tcp" {
		b.Placement = topology.Apart(b.size())
	}
	if len(b.Placement.Hosts) < b.size() {
		if trouble == nil {
			arrive := shared.excuse(ctx, handOverTopic, b.Placement.Neighbors(b.Rank)[0])
			trouble = b.attach(ctx)
			arrive()
		}
		if err := b.confirmHosts(ctx, shared, trouble); err != nil {
			return err
		}
	}
	if hosts := b.Placement.Hosts; b.Settings.Transport == "shm" && len(hosts) > 1 {
		return backends.Faultf(backends.ErrUnsupported, hosts[1][:1],
			"LCCL_TRANSPORT is shm, but rank %d cannot share memory with rank 0", hosts[1][0])
	}
	if b.Bus == nil {
		return b.attach(ctx)
	}
	return nil
}

func checkAlike(identities []identity) error {
	for rank, other := range identities {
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
func (b *Builder) confirmHosts(ctx context.Context, shared *exchange, trouble error) error {
	var mine string
	if trouble != nil {
		mine = fmt.Sprintf("%.300s", trouble)
	}
	troubles, err := share(ctx, shared, handOverTopic, mine)
	first := slices.IndexFunc(troubles, func(text string) bool { return text != "" })
	switch {
	case err != nil || first < 0:
		return err
	case b.Settings.Transport == "shm":
		return backends.Faultf(backends.ErrSystem, []int{first}, "LCCL_TRANSPORT is shm, but rank %d cannot share memory: %s",
			first, strings.TrimPrefix(troubles[first], backends.ErrSystem.Error()+": "))
	}
	planned := b.Placement
	broken := func(rank int) bool {
		return slices.ContainsFunc(planned.Neighbors(rank), func(r int) bool { return troubles[r] != "" })
	}
	b.Placement = topology.Place(b.size(), func(rank int) int {
		if broken(rank) {
			return rank
		}
		return planned.Neighbors(rank)[0]
	})
	if broken(b.Rank) {
		b.Settings.Log("falling back to TCP", "rank", b.Rank, "cause", trouble)
		b.Discard()
	}
	return nil
}

// attach makes one attempt to get the memory of this rank's host.
func (b *Builder) attach(ctx context.Context) (err error) {
	neighbors := b.Placement.Neighbors(b.Rank)
	switch geometry := b.Tuning.Geometry(len(neighbors)); {
	case len(neighbors) == 1:
		b.Bus, err = shm.Solo(geometry)
	case neighbors[0] == b.Rank:
		if b.Bus, err = b.provider.Host(geometry); err != nil {
			b.provider.Close() // or the others would wait at it
		}
	default:
		b.Bus, err = shm.Join(ctx, b.secret, neighbors[0], geometry, b.Placement.Local[b.Rank])
	}
	return err
}

// attachKnown is attach for ranks that are known to be on one host, whose leader may be late.
func (b *Builder) attachKnown(ctx context.Context) (err error) {
	neighbors := b.Placement.Neighbors(b.Rank)
	if len(neighbors) > 1 && neighbors[0] == b.Rank {
		if b.provider, err = shm.NewProvider(b.secret, b.Rank); err != nil {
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
