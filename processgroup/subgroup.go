package processgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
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
	// These count them by name and members, so that one which is made again is another. Group.mu guards them.
	made, tried map[string]int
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
	g.subgroups.tried[key]++
	failureKey := "failure/" + digestOf(fmt.Append(nil, key, g.subgroups.tried[key]))
	g.mu.Unlock()

	var notes store.Store
	if s != nil {
		notes = store.ForMeeting("lccl/"+g.roster.name+"/", s)
	}
	waiting, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	var news error
	watcher.Go(func() {
		if news = g.watchNotes(waiting, notes, failureKey, child.name, members); news != nil {
			stop()
		}
	})
	comm, err := parent.LocalSubgroup(waiting, name, members, child.getenv)
	stop()
	watcher.Wait()
	if err != nil {
		if notes != nil && (errors.Is(err, backends.ErrSystem) || errors.Is(err, backends.ErrInvalid)) {
			_ = notes.Set(ctx, failureKey, fmt.Appendf(nil, "%d %.300s", child.rank, err)) // the cause matters more
		}
		return cmp.Or(news, err)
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

// watchNotes is for a rank that waits for the members of its host. If that takes long, it looks in the
// store for what they could not otherwise tell it: that one has failed before it could be reached, or
// that a rank is waiting for other members under the same name. It returns nil if ctx ends first.
func (g *Group) watchNotes(ctx context.Context, notes store.Store, failureKey, name string, members []int) error {
	const lookEvery = 500 * time.Millisecond
	list := fmt.Sprintf(" names %v", members)
	key, own := "members/"+name, fmt.Appendf(nil, "rank %d%s", g.rank, list)
	for first := true; notes != nil; first = false {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(lookEvery):
		}
		// A store that fails has no news, and the members do not need it.
		if failed, _ := notes.Check(ctx, failureKey); failed {
			note, _ := notes.Get(ctx, failureKey)
			number, cause, _ := strings.Cut(string(note), " ")
			if rank, err := strconv.Atoi(number); err == nil && rank >= 0 && rank < len(members) {
				return backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot start: %s", rank, cause)
			}
		}
		if first {
			_ = notes.Set(ctx, key, own)
		} else if last, err := notes.Get(ctx, key); err == nil && !strings.HasSuffix(string(last), list) {
			_ = notes.Set(ctx, key, own) // for the other to see in turn
			return backends.Faultf(backends.ErrMismatch, nil, "ranks of group %s name different members for the group "+
				"(%.100s, but %.100s): every rank must make the same groups in the same order", g.name, own, last)
		}
	}
	return nil
}
