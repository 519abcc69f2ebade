package processgroup

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"lccl/backends"
	"lccl/store"
)

// A subgrouper is a communicator of which some ranks can make another, without the rest.
type subgrouper interface {
	// Subgroup sends messages, and may fail the communicator if it fails.
	Subgroup(ctx context.Context, name string, members []int) (backends.Communicator, error)
	// LocalSubgroup sends nothing. It returns nil, on all members, unless they share a host.
	LocalSubgroup(ctx context.Context, name string, members []int, getenv func(string) string) (backends.Communicator, error)
}

// subgroups is what a group keeps for [Group.Subgroup].
type subgroups struct {
	// made counts them by name and members, so that one which is made again is another. Group.mu guards it.
	made map[string]int
	// sending is held for reading by those that use the group's communicator, which must not be closed meanwhile.
	sending sync.RWMutex
}

// Subgroup returns a new group of members, which are ranks of g, in that order. Only they call it,
// all with the same name, and all with a store or all without. Options that are zero are
// taken from g; the backend always is.
//
// Members that share a host need no store, and nothing more of g, which may have failed. Others
// meet in s if it is not nil, and then leave g alone too. Without it they use g's messages,
// and g may fail if they do.
func (g *Group) Subgroup(ctx context.Context, members []int, s store.Store, options Options) (*Group, error) {
	sorted := slices.Compact(slices.Sorted(slices.Values(members)))
	if len(sorted) != len(members) || !slices.Contains(members, g.rank) || sorted[0] < 0 || sorted[len(sorted)-1] >= g.size {
		return nil, g.opError("subgroup", 0, invalidf("the members must be distinct ranks of the group, this one among them"))
	}
	options.Name = cmp.Or(options.Name, g.name+"/"+digestOf(fmt.Append(nil, members))[:8])
	child, err := newGroup(slices.Index(members, g.rank), len(members), g.bequeath(options, members))
	if err == nil {
		err = g.connectSubgroup(ctx, child, members, s)
	}
	if err != nil {
		return nil, child.opError("create", 0, err)
	}
	return child, nil
}

func (g *Group) connectSubgroup(ctx context.Context, child *Group, members []int, s store.Store) error {
	parent, able := g.comm.(subgrouper)
	if !able {
		return child.join(ctx, s)
	}
	ctx, cancel := context.WithTimeout(ctx, child.Timeout())
	defer cancel()
	key := fmt.Sprintf("%q %v", child.name, members)
	g.mu.Lock()
	name := fmt.Sprintf("%q %d", child.name, g.subgroups.made[key])
	g.mu.Unlock()

	watched, stop := g.watchMembers(ctx, s, child.name, members)
	comm, err := parent.LocalSubgroup(watched, name, members, child.getenv)
	if mismatch := stop(); err != nil {
		return cmp.Or(mismatch, err)
	}
	switch {
	case comm != nil:
	case s != nil:
		return child.join(ctx, s)
	default:
		g.subgroups.sending.RLock()
		defer g.subgroups.sending.RUnlock()
		ctx, stop := g.whileHealthy(ctx)
		defer stop()
		if comm, err = parent.Subgroup(ctx, name, members); err != nil {
			return cmp.Or(g.comm.Err(), err)
		}
	}
	g.mu.Lock()
	g.subgroups.made[key]++
	g.mu.Unlock()
	child.adopt(comm, g.roster.child("subgroup "+name, members))
	return nil
}

// watchMembers returns a context that ends if s shows a rank of g waiting for other members under
// the same name, and a stop that then returns the mismatch. Such ranks would otherwise never
// hear of each other. It leaves s alone unless the wait is long.
func (g *Group) watchMembers(ctx context.Context, s store.Store, name string, members []int) (_ context.Context, stop func() error) {
	const lookEvery = time.Second
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	var mismatch error
	look := func() error {
		select {
		case <-ctx.Done():
		case <-time.After(lookEvery):
		}
		return ctx.Err()
	}
	watcher.Go(func() {
		if s == nil || look() != nil {
			return
		}
		view, list := store.ForMeeting("lccl/"+g.roster.name+"/members/", s), fmt.Sprintf(" names %v", members)
		own := fmt.Appendf(nil, "rank %d%s", g.rank, list)
		for err := view.Set(ctx, name, own); err == nil && look() == nil; {
			var last []byte
			if last, err = view.Get(ctx, name); err == nil && !strings.HasSuffix(string(last), list) {
				_ = view.Set(ctx, name, own) // for the other to see in turn
				mismatch = backends.Faultf(backends.ErrMismatch, nil, "ranks of group %s name different members for the group "+
					"(%.100s, but %.100s): every rank must make the same groups in the same order", g.name, own, last)
				cancel(mismatch)
			}
		}
	})
	return ctx, func() error {
		cancel(nil)
		watcher.Wait()
		return mismatch
	}
}
