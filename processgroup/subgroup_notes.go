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
	"lccl/internal/poll"
	"lccl/internal/ranks"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// storeGrace bounds a look at the store by a member that has an error to report if the store has no better news.
const storeGrace = 2 * time.Second

// subgroupNotes are what the members of a subgroup that is slow to form tell each other through the
// store, as they may have no other way. A store that fails has no news: they do not depend on it.
type subgroupNotes struct {
	store   store.Store // may be nil
	waiting waitingNote
	parent  *Group
	members []int

	failureKey, meetingKey string
}

// subgroupNotes is for the subgroup with that [subgroupKey], which has been made, and tried, so many times.
func (g *Group) subgroupNotes(s store.Store, waiting waitingNote, key string, members []int, made, tried int) subgroupNotes {
	if s != nil {
		s = store.ForMeeting("lccl/"+g.roster.name+"/", s)
	}
	keyOf := func(count int) string { return digestOf(fmt.Appendf(nil, "%s %d", key, count)) }
	return subgroupNotes{
		store: s, waiting: waiting, parent: g, members: members,
		meetingKey: "meeting/" + keyOf(made), failureKey: "failure/" + keyOf(tried),
	}
}

func (n subgroupNotes) rank() int                   { return slices.Index(n.members, n.parent.rank) }
func (n subgroupNotes) presenceKey(rank int) string { return fmt.Sprint(n.meetingKey, "/", rank) }

// blameAbsent returns a timeout that names the members which have not come, if the store knows of any.
// The messages of a tree show a rank only which of its neighbors is silent.
func (n subgroupNotes) blameAbsent(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeGrace)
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

// meetingIsAsked is for a member whose wait has failed, perhaps because another has left for the store.
func (n subgroupNotes) meetingIsAsked(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, storeGrace)
	defer cancel()
	asked, _ := rendezvous.Exist(ctx, n.store, n.meetingKey)
	return asked
}

var errMeetingAsked = errors.New("a member has gone to the store")

// watch returns what the others have told, or that a rank is waiting for other members
// under the same name, or in another place. It returns nil if ctx ends first.
func (n subgroupNotes) watch(ctx context.Context) error {
	list := fmt.Sprintf(" names %v", n.members)
	own := fmt.Sprintf("rank %d%s", n.parent.rank, list)
	for first, every := true, lookEvery(ctx); n.store != nil && poll.Sleep(ctx, every); first = false {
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
			n.waiting.write(ctx, n.parent.roster.name, own)
			continue
		}
		switch place, last, found := n.waiting.read(ctx); {
		case !found:
		case place != n.parent.roster.name:
			n.askForMeeting(ctx) // before leaving, which ends the wait of some others
			return errMeetingAsked
		case !strings.HasSuffix(last, list):
			n.waiting.write(ctx, place, own) // for the other to see in turn
			return backends.Faultf(backends.ErrMismatch, nil, "ranks of group %s name different members for the group "+
				"(%.100s, but %.100s): every rank must make the same groups in the same order", n.parent.name, own, last)
		}
	}
	return nil
}

// lookEvery returns the time between looks at the store. It takes up to four for all members to follow one there.
func lookEvery(ctx context.Context) time.Duration {
	deadline, _ := ctx.Deadline()
	return min(500*time.Millisecond, time.Until(deadline)/8)
}

// A waitingNote says where a member of a new group is waiting, and for whom. All members write the one key,
// which an earlier job may have left. So a member believes only what has replaced a note of its own.
type waitingNote struct {
	store store.Store // may be nil
	key   string
}

// inStore is the place of a member that has no parent. That of any other is its parent's roster name.
const inStore = "store"

// newWaitingNote is for a group that is called name. Shared, if not empty, is the roster name of
// a group that all its members are sure to have, and tells it from others that are called the same.
func newWaitingNote(s store.Store, shared, name string) waitingNote {
	if s != nil {
		s = store.ForMeeting("lccl/", s)
	}
	return waitingNote{s, "waiting/" + shared + strconv.Quote(name)}
}

func (w waitingNote) write(ctx context.Context, place, whom string) {
	_ = w.store.Set(ctx, w.key, []byte(place+" "+whom))
}

func (w waitingNote) read(ctx context.Context) (place, whom string, found bool) {
	if exists, _ := rendezvous.Exist(ctx, w.store, w.key); !exists {
		return "", "", false
	}
	note, _ := w.store.Get(ctx, w.key)
	return strings.Cut(string(note), " ")
}

// meetInStore has g join in s, and calls there any member that is waiting in a parent.
func (w waitingNote) meetInStore(ctx context.Context, g *Group, s store.Store) error {
	err, _ := watching(ctx, func(ctx context.Context) error { return g.join(ctx, s) }, func(ctx context.Context) error {
		for every := lookEvery(ctx); s != nil && poll.Sleep(ctx, every); {
			if place, _, found := w.read(ctx); found && place != inStore {
				w.write(ctx, inStore, "")
			}
		}
		return nil
	})
	return err
}
