package processgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"lccl/backends"
	"lccl/store"
)

// A subgrouper is a communicator of which some ranks can make another, without the rest.
type subgrouper interface {
	Subgroup(ctx context.Context, name string, members []int) (backends.Communicator, error)
	// SubgroupWith returns nil if getenv asks for the members to be connected otherwise than they are.
	SubgroupWith(ctx context.Context, name string, members []int, getenv func(string) string) (backends.Communicator, error)
	// ShareHost reports whether members do. Otherwise their subgroup needs the communicator's messages.
	ShareHost(members []int) bool
}

// subgroups is what a group keeps for [Group.Subgroup].
type subgroups struct {
	// These count them by name and members, so that one which is made again is another. Group.mu guards them.
	made, tried map[string]int
}

// Subgroup returns a new group of members, which are ranks of g, in that order. Only they call it,
// all with the same name, and all with a store or all without. Options that are zero, but for
// NCCL, are taken from g; the backend always is.
//
// The members need no store, and a subgroup that cannot be made does not fail g. Those on several hosts
// use g's messages. If g has failed, they meet in s unless that is nil.
func (g *Group) Subgroup(ctx context.Context, members []int, s store.Store, options Options) (*Group, error) {
	sorted := slices.Compact(slices.Sorted(slices.Values(members)))
	if len(sorted) != len(members) || !slices.Contains(members, g.rank) || sorted[0] < 0 || sorted[len(sorted)-1] >= g.size {
		return nil, g.opError("subgroup", invalidf("the members must be distinct ranks of the group, this one among them"))
	}
	options.Name = cmp.Or(options.Name, g.name+"/"+digestOf(fmt.Append(nil, members))[:8])
	child, err := newGroup(slices.Index(members, g.rank), len(members), g.bequeath(options, members))
	if err == nil {
		err = g.connectOrMeet(ctx, child, members, s)
	}
	if err != nil {
		return nil, child.opError("create", err)
	}
	return child, nil
}

func (g *Group) connectOrMeet(ctx context.Context, child *Group, members []int, s store.Store) error {
	ctx, cancel := context.WithTimeout(ctx, child.Timeout())
	defer cancel()
	waiting := newWaitingNote(s, g.roster.name, child.name)
	if connected, err := g.connectSubgroup(ctx, child, members, s, waiting); connected || err != nil {
		return err
	}
	err := waiting.meetInStore(ctx, child, s)
	if err == nil {
		g.countSubgroup(child.name, members)
	}
	return err
}

// connectSubgroup reports false, with no error, if the members have to find another way than through g.
func (g *Group) connectSubgroup(ctx context.Context, child *Group, members []int, s store.Store, waiting waitingNote) (bool, error) {
	parent, able := g.comm.(subgrouper)
	if !able {
		return false, nil
	}
	key := subgroupKey(child.name, members)
	g.mu.Lock()
	made := g.subgroups.made[key]
	g.subgroups.tried[key]++
	notes := g.subgroupNotes(s, waiting, key, members, made, g.subgroups.tried[key])
	g.mu.Unlock()

	name := fmt.Sprintf("%q %d", child.name, made)
	comm, err := connectThroughParent(ctx, parent, name, child.getenv, notes)
	switch {
	case comm == nil && err == nil && s == nil:
		comm, err = parent.Subgroup(ctx, name, members)
	case comm == nil && err == nil:
		if g.canConnect(members) { // otherwise they learn of g's failure themselves
			notes.askForMeeting(ctx)
		}
		return false, nil
	}
	if err != nil {
		return false, err
	}
	g.countSubgroup(child.name, members)
	child.backend = g.backend
	child.adopt(comm, g.roster.child("subgroup "+name, members))
	return true, nil
}

// canConnect reports whether a subgroup of members may do without a store. On one host that does not
// depend on g's failure, which they would learn of at different times, and so choose different parents.
func (g *Group) canConnect(members []int) bool {
	parent, able := g.comm.(subgrouper)
	return able && (parent.ShareHost(members) || g.comm.Err() == nil)
}

func subgroupKey(name string, members []int) string { return fmt.Sprintf("%q %v", name, members) }

func (g *Group) countSubgroup(name string, members []int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.subgroups.made[subgroupKey(name, members)]++
}

// connectThroughParent returns nil, with no error, if the members have to meet in the store.
func connectThroughParent(
	ctx context.Context, parent subgrouper, name string, getenv func(string) string, notes subgroupNotes,
) (comm backends.Communicator, _ error) {
	err, news := watching(ctx, func(ctx context.Context) (err error) {
		comm, err = parent.SubgroupWith(ctx, name, notes.members, getenv)
		return err
	}, notes.watch)
	switch acrossHosts := notes.store != nil && !parent.ShareHost(notes.members); {
	case err == nil:
		return comm, nil
	case errors.Is(news, errMeetingAsked):
		return nil, nil
	case news != nil:
		return nil, news
	case notes.store != nil && ctx.Err() == nil && notes.meetingIsAsked(ctx):
		return nil, nil
	case acrossHosts && errors.Is(err, backends.ErrTimeout) && ctx.Err() != nil:
		return nil, cmp.Or(notes.blameAbsent(ctx), err)
	case acrossHosts && ctx.Err() == nil && !errors.Is(err, backends.ErrDied):
		return nil, nil
	case errors.Is(err, backends.ErrSystem), errors.Is(err, backends.ErrInvalid):
		notes.tellFailure(ctx, err)
	}
	return nil, err
}
