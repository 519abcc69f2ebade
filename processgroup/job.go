package processgroup

import (
	"context"
	"errors"
	"time"

	"lccl/backends"
	"lccl/internal/poll"
	"lccl/internal/ranks"
	"lccl/store"
)

// A Job has one rank's groups whose [Options.GlobalRanks] number the same processes.
// It is for a framework that is asked for a group by its members, and not by its parent.
type Job struct {
	// World has all the job's ranks, or is nil on all. A new group does not wait out its timeout for a member that it has lost.
	World *Group
	// Others are in the order in which they were made.
	Others []*Group
}

// NewGroup is [New], but makes the group as a subgroup of the first of j's that has all of
// options.GlobalRanks and can still connect them. Of that group's options it takes only the backend.
//
// The members meet in s if there is no such group, or if they do not all find the same one,
// which takes them a second or two to notice.
func (j Job) NewGroup(ctx context.Context, s store.Store, rank, size int, options Options) (*Group, error) {
	if len(options.GlobalRanks) == 0 {
		return New(ctx, s, rank, size, options)
	}
	g, err := newGroup(rank, size, options)
	if err == nil {
		err = j.unlessMemberIsLost(ctx, g, func(ctx context.Context) error { return j.connect(ctx, g, s) })
	}
	if err != nil {
		return nil, g.opError("create", err)
	}
	return g, nil
}

func (j Job) connect(ctx context.Context, g *Group, s store.Store) error {
	ctx, cancel := context.WithTimeout(ctx, g.Timeout())
	defer cancel()
	var world string
	if j.World != nil {
		world = j.World.roster.name
	}
	waiting, candidates := newWaitingNote(s, world, g.name), append([]*Group{j.World}, j.Others...)
	for _, parent := range candidates {
		members := g.ranksIn(parent)
		if members == nil || !parent.canConnect(members) {
			continue
		}
		if connected, err := parent.connectSubgroup(ctx, g, members, s, waiting); connected || err != nil {
			return err
		}
		// If it has failed meanwhile, the members that knew so sooner are waiting in the next.
		if parent.canConnect(members) {
			break
		}
	}
	if err := waiting.meetInStore(ctx, g, s); err != nil {
		return err
	}
	// The members may have tried different parents, and must still have the same count in each.
	for _, parent := range candidates {
		if members := g.ranksIn(parent); members != nil {
			parent.countSubgroup(g.name, members)
		}
	}
	return nil
}

// ranksIn returns the ranks that g's members have in other, or nil unless that has them all.
func (g *Group) ranksIn(other *Group) []int {
	if other == nil || other.size < g.size {
		return nil
	}
	rankOf := make(map[int]int, other.size)
	for rank, global := range other.GlobalRanks() {
		rankOf[global] = rank
	}
	members := make([]int, g.size)
	for i, global := range g.globalRanks {
		rank, found := rankOf[global]
		if !found || (rank == other.rank) != (i == g.rank) {
			return nil
		}
		members[i] = rank
		delete(rankOf, global) // so that it cannot be a member twice
	}
	return members
}

// unreachableGrace is how long a new group waits for a member that the world could not reach. The network may have healed.
const unreachableGrace = 5 * time.Second

// unlessMemberIsLost calls connect, and ends its context if the world loses one of g's members.
func (j Job) unlessMemberIsLost(ctx context.Context, g *Group, connect func(context.Context) error) error {
	members := g.ranksIn(j.World)
	if members == nil {
		return connect(ctx)
	}
	began := time.Now()
	err, _ := watching(ctx, connect, func(ctx context.Context) error {
		for poll.Sleep(ctx, 50*time.Millisecond) {
			loss := j.World.lossAmong(members)
			if loss != nil && (!errors.Is(loss, backends.ErrUnreachable) || time.Since(began) > unreachableGrace) {
				return loss
			}
		}
		return nil
	})
	// The loss is the cause even if something else failed first, such as a store that died with the member.
	loss := j.World.lossAmong(members)
	if err == nil || loss == nil {
		return err
	}
	_ = j.World.Err() // the program is about to learn of that failure, so Close need not report it
	return loss
}

// lossAmong returns g's failure, in the terms of a group of members, if that is the loss of any of them.
func (g *Group) lossAmong(members []int) error {
	return ranks.LossAmong(members, g.comm.Err(), "group "+g.name)
}
