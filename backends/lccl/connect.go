package lccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/bootstrap"
	"lccl/backends/lccl/internal/composite"
	"lccl/backends/lccl/internal/interhost"
	"lccl/backends/lccl/internal/intrahost"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/membership/consensus"
	"lccl/backends/lccl/internal/network"
	"lccl/backends/lccl/internal/p2p"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/transport/stripe"
)

// connect makes b's communicator, and returns when all ranks have theirs.
func connect(ctx context.Context, b *bootstrap.Builder) (*communicator, error) {
	c, err := newCommunicator(b)
	if err != nil {
		return nil, err
	}
	b.Bus, b.Node = nil, nil
	err = c.awaitRanks(ctx)
	if err == nil && c.acrossHosts != nil {
		err = c.agreeOnRoundTrip(ctx)
	}
	b.Discard() // the segment's provider, which must close before the bus does
	if err == nil {
		c.bus.Settle()
		c.settings.Log("connected", "rank", c.rank, "ranks", c.Size(), "hosts", len(c.placement.Hosts),
			"shares memory with", c.neighbors(), "listens at", c.network.Addresses())
		err = c.network.Move(ctx, network.Move{
			Settings: c.settings, Tuning: c.tuning, Secret: c.secret(),
			Gather:  func(ctx context.Context, mine, all []byte) error { return gatherFor(ctx, c, mine, all) },
			Barrier: c.barrier, UseMemory: func(f rma.Fabric) { c.windows.Fabric = f }, UseEndpoint: c.acrossHosts.SetEndpoint,
		})
	}
	if err != nil {
		_ = c.Close() // ours never fails
		return nil, err
	}
	c.connected.Store(true)
	return c, nil
}

// awaitRanks returns once all have come, and this one watches those that it is to. The connections
// for the barrier are made while those for watching are, as each takes three round trips.
func (c *communicator) awaitRanks(ctx context.Context) error {
	barrier, err := c.Start(&backends.Op{Kind: backends.Barrier})
	if err != nil {
		return err
	}
	done, err := barrier.Advance(0)
	watching := c.network.AwaitWatching(ctx)
	if !done {
		err = connecting.Finish(ctx, c, barrier)
	}
	return cmp.Or(watching, err)
}

// agreeOnRoundTrip gives all ranks one figure for the distance between hosts, by which they choose their algorithms.
// It also keeps each from returning before all are watching.
func (c *communicator) agreeOnRoundTrip(ctx context.Context) error {
	longest := []int64{int64(c.network.Endpoint.RoundTrip())}
	b := backends.Slice(longest)
	err := connecting.Run(ctx, c, &backends.Op{Kind: backends.AllReduce, DType: b.DType(), Reduce: backends.Max, In: b, Out: b})
	c.network.Endpoint.Distance = time.Duration(longest[0])
	c.acrossHosts.SetRoundTrip(c.network.Endpoint.Distance)
	return err
}

// newCommunicator takes over b's bus and node, unless it fails.
func newCommunicator(b *bootstrap.Builder) (_ *communicator, err error) {
	c := &communicator{tuning: b.Tuning, clique: b.Clique, rank: b.Rank, placement: b.Placement, settings: b.Settings, bus: b.Bus}
	c.health = membership.NewHealth(c.placement, c.rank, c.bus)
	c.windows = newWindows(c)
	c.onHost = intrahost.New(intrahost.Config{
		Bus: c.bus, Health: c.health, Tuning: c.tuning, Placement: c.placement, Rank: c.rank,
		Helpers: c.settings.Helpers, Symmetric: c.windows.Locate,
	})
	if c.network, err = network.New(network.Config{
		Clique: c.clique, Rank: c.rank, Placement: c.placement, Health: c.health, Bus: c.bus, Node: b.Node,
		LastReached: c.onHost.LastReached,
	}); err != nil {
		return nil, err
	}
	c.messages = p2p.New(c.network, c.rank, c.Size(), c.tuning.Limits(c.Size()))
	c.composites = composite.Runner{Rank: c.rank, Size: c.Size(), Health: c.health, Start: c.startCollective}
	c.health.Announce = c.network.Announce
	c.health.Stop = func(cause error) {
		c.windows.Stop(cause)
		c.network.Wake()
	}
	own := consensus.NewListener(c.rank, c.Size())
	c.succession.shrinkListeners = []*consensus.Listener{own}
	c.succession.closing, c.succession.stop = context.WithCancelCause(context.Background())
	if b.Node != nil {
		hosts := len(c.placement.Hosts)
		c.network.Endpoint.Limits = stripe.Limits{Stripes: c.tuning.StripesTo(hosts), Copies: c.tuning.CopiesTo(hosts, len(c.neighbors()))}
		c.acrossHosts = interhost.New(interhost.Config{
			Rank: c.rank, Placement: c.placement, Tuning: c.tuning, Health: c.health,
			Host: c.onHost, Endpoint: c.network.Endpoint, Progress: c.network.Progress,
		})
		own.StopListening = b.Node.Close
		c.network.Start(b.Addresses, network.Services{
			Windows: c.windows.Serve, Drain: c.messages.Drain, ExpectsCalls: c.expectsCalls, Shrink: own.Answer,
		})
	}
	return c, nil
}

// expectsCalls reports whether any rank may call this one: to watch it, to send to it or to use its windows.
func (c *communicator) expectsCalls() bool {
	return !c.connected.Load() || c.messages.AwaitsAnySender() || c.windows.made.Load() > 0
}

func (c *communicator) Close() error {
	c.closing.Do(func() {
		// Once a failure is recorded, nothing but a running operation touches the bus.
		left := backends.Faultf(backends.ErrClosed, nil, "rank %d has left the group", c.rank)
		c.succession.stop(left)
		c.succession.running.Lock() // which waits for a Shrink
		c.succession.shrunk = false // so that the cause is what a later one reports
		c.succession.running.Unlock()
		cause := c.health.Fail(left)
		c.messages.Close(cause)
		c.gathering.Lock() // which waits for those that have just lost their messages
		defer c.gathering.Unlock()
		c.windows.close()
		if !errors.Is(cause, backends.ErrClosed) {
			c.bus.Leave()
		}
		if c.acrossHosts != nil {
			c.acrossHosts.Close()
		}
		c.network.Close()
		c.onHost.Close()
		c.composites.Close()
		c.bus.Close()
		for _, s := range c.succession.shrinkListeners {
			s.Release()
		}
		// A successor's listener keeps this communicator in memory, which must not keep its own forebears.
		c.succession.shrinkListeners = nil
	})
	return nil
}

// splitShape marks the exchanges of a split, so that they match no user's all-gather.
const splitShape = 0x73706c6974

// split makes one rank's share of a split. It returns nil for NoColor. The new
// clique keeps its parent's hosts and settings, and the parent carries what a store would.
func split(ctx context.Context, s backends.Split) (*communicator, error) {
	parent := s.Parent.(*communicator)
	parent.splits++
	choices := make([]int64, 2*parent.Size())
	if err := gatherFor(ctx, parent, []int64{int64(s.Color), int64(s.Key)}, choices); err != nil {
		return nil, err
	}
	if s.Color == backends.NoColor {
		return nil, parent.awaitListeners(ctx)
	}
	var members []int
	for r := range parent.Size() {
		if choices[2*r] == int64(s.Color) {
			members = append(members, r)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(choices[2*a+1], choices[2*b+1]) })

	b := parent.childOf("split", fmt.Append(nil, parent.splits, s.Color), members)
	defer b.Discard()
	if err := b.Listen(); err != nil {
		return nil, parent.health.Fail(parent.health.Blaming("listen", err))
	}
	if err := parent.awaitListeners(ctx); err != nil {
		return nil, err
	}
	child, err := connectChild(ctx, b)
	if err != nil {
		err = inParentsTerms(err, members)
		parent.Abort(err)
	}
	return child, err
}

func gatherFor[T backends.Element](ctx context.Context, c *communicator, mine, all []T) error {
	in, out := backends.Slice(mine), backends.Slice(all)
	return connecting.Run(ctx, c, &backends.Op{Kind: backends.AllGather, DType: in.DType(), Shape: splitShape, In: in, Out: out})
}

// awaitListeners returns once all ranks of a split are listening, if they have to.
func (c *communicator) awaitListeners(ctx context.Context) error {
	if c.network.Node == nil {
		return nil
	}
	return connecting.Run(ctx, c, &backends.Op{Kind: backends.Barrier, Shape: splitShape})
}

// inParentsTerms renumbers the ranks that a new clique's error blames.
func inParentsTerms(err error, members []int) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if !ok {
		return err
	}
	var blamed []int
	for _, r := range fault.Ranks {
		blamed = append(blamed, members[r])
	}
	slices.Sort(blamed)
	return backends.Faultf(fault.Class, blamed, "in the new group, whose ranks are the old %v: %s", members, fault.Detail)
}

// Subgroup returns a new communicator of members, in that order, which are the only ranks to
// call it. It runs no collective of c, and does not fail it. Name tells it from their other subgroups.
func (c *communicator) Subgroup(ctx context.Context, name string, members []int) (backends.Communicator, error) {
	child, err := c.subgroup(ctx, name, members, c.settings)
	switch {
	case err == nil:
		return child, nil
	case !c.ShareHost(members) && c.health.Err() != nil:
		return nil, c.health.Err()
	case len(members) == c.Size() && slices.IsSorted(members):
		return nil, err
	default:
		return nil, inParentsTerms(err, members)
	}
}

// SubgroupWith is Subgroup with settings of its own, and errors in the new clique's terms.
// It returns nil if getenv has changed a setting that decides how the members are connected.
func (c *communicator) SubgroupWith(
	ctx context.Context, name string, members []int, getenv func(string) string,
) (backends.Communicator, error) {
	s, err := settings.Read(getenv)
	if err != nil || !s.ConnectsLike(c.settings, c.ShareHost(members)) {
		return nil, err
	}
	child, err := c.subgroup(ctx, name, members, s)
	if err != nil {
		return nil, err
	}
	return child, nil
}

// ShareHost reports whether members do. Their subgroup then sends nothing through c, which may have failed or been closed.
func (c *communicator) ShareHost(members []int) bool {
	return !slices.ContainsFunc(members, func(r int) bool { return !c.placement.SameHost(r, members[0]) })
}

func (c *communicator) subgroup(ctx context.Context, name string, members []int, s settings.Settings) (*communicator, error) {
	b := c.childOf("subgroup", fmt.Appendf(nil, "%q %v", name, members), members)
	defer b.Discard()
	if b.Settings = s; !c.ShareHost(members) {
		c.gathering.RLock()
		err := b.ListenTogether(ctx, c.Start)
		c.gathering.RUnlock()
		if err != nil {
			return nil, err
		}
	}
	return connectChild(ctx, b)
}

// childOf returns the builder of a clique of some of c's ranks. Kind and name tell it from c's other children.
func (c *communicator) childOf(kind string, name []byte, members []int) *bootstrap.Builder {
	return bootstrap.Parent{
		Tuning: c.tuning, Clique: c.clique, Rank: c.rank, Settings: c.settings, Placement: c.placement, Node: c.network.Node,
	}.Child(kind, name, members)
}

// connectChild returns when all ranks of b, which are listening, have their communicators.
func connectChild(ctx context.Context, b *bootstrap.Builder) (*communicator, error) {
	if err := b.Attach(ctx); err != nil {
		return nil, err
	}
	return connect(ctx, b)
}
