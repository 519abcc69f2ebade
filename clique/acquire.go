package clique

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"lccl/backends"
)

// A Request is one local rank's share of an [Acquire].
type Request struct {
	// Collectives is the backend, and the same for all local ranks. It must be
	// comparable, as a pointer is. It and its cached cliques are kept until its Destroy.
	Collectives backends.Collectives
	Key         Key
	// Rank is the caller's place in Key.
	Rank int
	Run  RunID
	// Config, with its cap on channels, applies when the clique is made. A cached
	// clique keeps its own: cliques that must differ in it need different tags.
	Config backends.Config

	// ID returns the id on which all the clique's processes have agreed, as by
	// [Meet]. It is called only if the clique must be created, and for only one of
	// the local ranks. It may be nil if all ranks are local.
	ID func(ctx context.Context) (backends.UniqueID, error)

	// Parent, if set, is the caller's hold on a clique to split this one from,
	// even if one is cached. A split is a collective of the parent: each of its
	// ranks calls Acquire with it as Parent, or [Lock.Abstain]. If the split fails
	// for any reason but an invalid Request, the parent has failed.
	Parent *Lock
	// Siblings are the other cliques that the split makes. Listing Key too does no harm.
	Siblings []Key
}

// A participant is what each local rank brings to an acquisition.
type participant struct {
	Request
	ctx     context.Context
	outcome chan outcome
}

type outcome struct {
	lock *Lock
	err  error
}

// Acquire returns a hold on a clique. All of its local ranks call Acquire at the
// same time with the same Run, and share one lock: other runs wait until each
// has ended its hold. The clique comes from the cache, unless there is none that
// works or the request has a Parent.
//
// A run that holds several cliques acquires them in the order of [Key.Compare].
// Locks are local, so runs that span processes must take turns in the same order
// in each. If one process has closed a clique that another still caches, the
// cached one fails at its first use, and is replaced at the next Acquire.
//
// A rank whose ctx ends fails the local ranks that are waiting with it. On a
// deadline, the error is a [backends.Fault] that names those who did not come.
func Acquire(ctx context.Context, r Request) (*Lock, error) { return process().acquire(ctx, r) }

func (g *registry) acquire(ctx context.Context, r Request) (*Lock, error) {
	local, err := g.localRanks(r.Key, r.Rank)
	if err != nil {
		return nil, err
	}
	if !reflect.ValueOf(r.Collectives).IsValid() || !reflect.ValueOf(r.Collectives).Comparable() {
		return nil, invalidf("the backend is a %T, and must be comparable", r.Collectives)
	}
	c := &call{cacheKey: cacheKey{r.Collectives, r.Key}}
	if r.Parent != nil {
		if err := r.checkSplit(); err != nil {
			return nil, err
		}
		c.parent = r.Parent.Key()
	}
	ctx, end := g.begin(ctx, c)
	defer end()

	lock, err := g.participate(&participant{r, ctx, make(chan outcome, 1)}, local)
	if err != nil && r.Parent != nil {
		// The parent's other ranks may be in the split already, waiting for this one.
		r.Parent.comm.Abort(r.splitFailure(err))
	}
	return lock, err
}

// participate meets the other local ranks. The last to come does the work for all.
func (g *registry) participate(p *participant, local []int) (*Lock, error) {
	m, last, err := g.gather(p.ctx, meetingKey{p.Key, p.Run, true}, local, p.Rank, p)
	if err != nil {
		return nil, err
	}
	if last {
		a := acquisition{registry: g, lead: p, local: local}
		for _, rank := range local {
			a.all = append(a.all, m.values[rank].(*participant))
		}
		a.serve()
	}
	// This wait ends with p.ctx, because the work does.
	o := <-p.outcome
	return o.lock, o.err
}

// An acquisition is the work that follows once all local ranks have come.
type acquisition struct {
	registry *registry
	lead     *participant
	all      []*participant // in rank order
	local    []int          // their ranks
}

// serve gives every participant its outcome, even if an ID function panics.
func (a *acquisition) serve() {
	var locks []*Lock
	var err error = backends.Faultf(backends.ErrAborted, []int{a.lead.Rank}, "rank %d panicked", a.lead.Rank)
	defer func() {
		// All are explained before any is told, since one that has its outcome ends its context.
		outcomes := make([]outcome, len(a.all))
		for i, p := range a.all {
			if err == nil {
				outcomes[i].lock = locks[i]
			} else {
				outcomes[i].err = a.explain(p, err)
			}
		}
		for i, p := range a.all {
			p.outcome <- outcomes[i]
		}
	}()
	// The work ends with any participant's context.
	ctx, cancel := context.WithCancel(a.lead.ctx)
	defer cancel()
	for _, p := range a.all {
		// A deadline has to stay one, for the backend to name who is missing.
		if deadline, ok := p.ctx.Deadline(); ok {
			var release context.CancelFunc
			ctx, release = context.WithDeadline(ctx, deadline)
			defer release()
		}
		defer context.AfterFunc(p.ctx, func() {
			if errors.Is(p.ctx.Err(), context.Canceled) {
				cancel()
			}
		})()
	}
	locks, err = a.obtain(ctx)
}

// explain returns the first cause of err, which may be only the echo of a cancellation.
func (a *acquisition) explain(p *participant, err error) error {
	if cause := ownCause(p.ctx); cause != nil {
		return cause
	}
	for _, other := range a.all {
		if ownCause(other.ctx) != nil {
			return gaveUp(other.ctx, other.Rank)
		}
	}
	return err
}

func (a *acquisition) obtain(ctx context.Context) (locks []*Lock, err error) {
	if err := a.checkAgreement(); err != nil {
		return nil, err
	}
	g := a.registry
	c, err := g.lock(ctx, cacheKey{a.lead.Collectives, a.lead.Key}, a.lead.Run, a.local)
	if err != nil {
		return nil, err
	}
	defer func() {
		if locks == nil {
			g.abandon(c)
		}
	}()
	// Only a holder changes the comms of a held clique, so we can read them without g.mu.
	if a.lead.Parent != nil || !c.works() {
		discard(g.refill(c, nil))
		comms, err := a.connect(ctx)
		if err != nil {
			return nil, err
		}
		g.refill(c, comms)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if c.failure != nil {
		return nil, c.failure
	}
	for _, rank := range a.local {
		locks = append(locks, &Lock{registry: g, clique: c, rank: rank, comm: c.comms[rank]})
	}
	return locks, nil
}

func (a *acquisition) checkAgreement() error {
	first := a.all[0]
	for _, p := range a.all[1:] {
		var subject string
		switch {
		case p.Collectives != first.Collectives:
			subject = "backends"
		case (p.Parent == nil) != (first.Parent == nil), p.Parent != nil && p.Parent.clique != first.Parent.clique:
			subject = "parents"
		default:
			continue
		}
		return backends.Faultf(backends.ErrMismatch, []int{first.Rank, p.Rank},
			"rank %d and rank %d of clique %v are in one process, but gave different %s",
			first.Rank, p.Rank, p.Key, subject)
	}
	return nil
}

func (c *clique) works() bool {
	for _, comm := range c.comms {
		if comm.Err() != nil {
			return false
		}
	}
	return len(c.comms) > 0
}

// refill gives a held clique other communicators, and returns those that it had.
func (g *registry) refill(c *clique, comms []backends.Communicator) []backends.Communicator {
	byRank := make(map[int]backends.Communicator, len(comms))
	for _, comm := range comms {
		byRank[comm.Rank()] = comm
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	old := slices.Collect(maps.Values(c.comms))
	c.comms = byRank
	return old
}

// abandon disposes of a clique that was locked but cannot be handed out.
func (g *registry) abandon(c *clique) {
	g.mu.Lock()
	clear(c.holders)
	comms, failure := g.evict(c), c.failure
	g.mu.Unlock()
	if failure != nil {
		for _, comm := range comms {
			comm.Abort(failure)
		}
	}
	discard(comms)
}

// connect makes a communicator for each participant.
func (a *acquisition) connect(ctx context.Context) ([]backends.Communicator, error) {
	if a.lead.Parent != nil {
		return a.split(ctx)
	}
	id, err := a.uniqueID(ctx)
	if err != nil {
		return nil, fmt.Errorf("getting the id of clique %v: %w", a.lead.Key, err)
	}
	whole := backends.Clique{ID: id}
	for _, m := range a.lead.Key.Members() {
		whole.Incarnations = append(whole.Incarnations, m.Incarnation)
	}
	local := make([]backends.LocalRank, len(a.all))
	for i, p := range a.all {
		local[i] = backends.LocalRank{Rank: p.Rank, Config: p.Config}
	}
	return a.lead.Collectives.NewCommunicators(ctx, whole, local)
}

func (a *acquisition) uniqueID(ctx context.Context) (backends.UniqueID, error) {
	for _, p := range a.all {
		if p.ID != nil {
			return p.ID(ctx)
		}
	}
	if len(a.all) < a.lead.Key.size() {
		return nil, invalidf("it has ranks in other processes, so the request needs an ID")
	}
	return a.lead.Collectives.NewUniqueID()
}
