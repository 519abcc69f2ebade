package processgroup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"lccl/backends"
	"lccl/internal/ranks"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// subgroupNotes are what the members of a subgroup that is slow to form tell each other through the
// store, as they may have no other way. A store that fails has no news: they do not depend on it.
type subgroupNotes struct {
	store   store.Store // may be nil
	parent  *Group
	members []int

	membersKey, failureKey, meetingKey string
}

// subgroupNotes is for a subgroup that has been made, and tried, so many times.
func (g *Group) subgroupNotes(s store.Store, name string, members []int, made, tried int) subgroupNotes {
	if s != nil {
		s = store.ForMeeting("lccl/"+g.roster.name+"/", s)
	}
	keyOf := func(count int) string { return digestOf(fmt.Appendf(nil, "%q %v %d", name, members, count)) }
	return subgroupNotes{
		store: s, parent: g, members: members,
		membersKey: "members/" + name, meetingKey: "meeting/" + keyOf(made), failureKey: "failure/" + keyOf(tried),
	}
}

func (n subgroupNotes) rank() int                   { return slices.Index(n.members, n.parent.rank) }
func (n subgroupNotes) presenceKey(rank int) string { return fmt.Sprint(n.meetingKey, "/", rank) }

// blameAbsent returns a timeout that names the members which have not come, if the store knows of any.
// The messages of a tree show a rank only which of its neighbors is silent.
func (n subgroupNotes) blameAbsent(ctx context.Context) error {
	const grace = 2 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	absent, err := rendezvous.Missing(ctx, n.store, n.presenceKey, 0, len(n.members))
	if absent = slices.DeleteFunc(absent, func(rank int) bool { return rank == n.rank() }); err != nil || len(absent) == 0 {
		return nil
	}
	return backends.Faultf(backends.ErrTimeout, absent, "%s did not come", ranks.List(absent))
}

// tellFailure is for a rank that has failed before it could be reached.
func (n subgroupNotes) tellFailure(ctx context.Context, cause error) {
	if n.store != nil {
		_ = n.store.Set(ctx, n.failureKey, fmt.Appendf(nil, "%d %.300s", n.rank(), cause))
	}
}

// askForMeeting is for a rank that goes to the store. The others follow it, now or when they come.
func (n subgroupNotes) askForMeeting(ctx context.Context) { _ = n.store.Set(ctx, n.meetingKey, nil) }

var errMeetingAsked = errors.New("a member has gone to the store")

// watch returns what the others have told, or that a rank is waiting for
// other members under the same name. It returns nil if ctx ends first.
func (n subgroupNotes) watch(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	lookEvery := min(500*time.Millisecond, time.Until(deadline)/4)
	list := fmt.Sprintf(" names %v", n.members)
	own := fmt.Appendf(nil, "rank %d%s", n.parent.rank, list)
	for first := true; n.store != nil; first = false {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(lookEvery):
		}
		if first {
			_ = n.store.Set(ctx, n.presenceKey(n.rank()), nil)
		}
		if failed, _ := rendezvous.Exist(ctx, n.store, n.failureKey); failed {
			note, _ := n.store.Get(ctx, n.failureKey)
			number, cause, _ := strings.Cut(string(note), " ")
			if rank, err := strconv.Atoi(number); err == nil && rank >= 0 && rank < len(n.members) {
				return backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot start: %s", rank, cause)
			}
		}
		if asked, _ := rendezvous.Exist(ctx, n.store, n.meetingKey); asked {
			return errMeetingAsked
		}
		if first {
			_ = n.store.Set(ctx, n.membersKey, own)
		} else if last, err := n.store.Get(ctx, n.membersKey); err == nil && !strings.HasSuffix(string(last), list) {
			_ = n.store.Set(ctx, n.membersKey, own) // for the other to see in turn
			return backends.Faultf(backends.ErrMismatch, nil, "ranks of group %s name different members for the group "+
				"(%.100s, but %.100s): every rank must make the same groups in the same order", n.parent.name, own, last)
		}
	}
	return nil
}
