package processgroup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// A testJob has the groups of each process, by its global rank. The processes take turns among so many hosts.
type testJob struct {
	t     *testing.T
	hosts int
	store store.Store
	jobs  [4]Job
}

func withJobs(t *testing.T, test func(*testing.T, *testJob)) {
	t.Parallel()
	for hosts := 1; hosts <= 2; hosts++ {
		t.Run(fmt.Sprint(hosts, " hosts"), func(t *testing.T) {
			t.Parallel()
			test(t, &testJob{t: t, hosts: hosts, store: store.NewMemory()})
		})
	}
}

func (j *testJob) try(global int, s store.Store, name string, members []int, timeout time.Duration) (*Group, error) {
	getenv := settings(map[string]string{"LCCL_HOST_ID": fmt.Sprint(global % j.hosts)})
	options := Options{Name: name, GlobalRanks: members, Timeout: timeout, Getenv: getenv}
	return j.jobs[global].NewGroup(j.t.Context(), s, slices.Index(members, global), len(members), options)
}

// make returns a group that it has checked. With a nil store, that can only have come from another group.
func (j *testJob) make(s store.Store, name string, members ...int) world {
	w, errs := make(world, len(members)), make([]error, len(members))
	together(len(members), func(rank int) { w[rank], errs[rank] = j.try(members[rank], s, name, members, hang) })
	require.NoError(j.t, errors.Join(errs...))
	j.t.Cleanup(func() { w.close(j.t) })
	w.each(func(g *Group) {
		for i, got := range gatherAll(j.t, g, members[g.Rank()]) {
			assert.EqualValues(j.t, members[i], got)
		}
	})
	return w
}

// keep offers these ranks of a group, or else all, as parents.
func (j *testJob) keep(w world, ranks ...int) world {
	for rank, g := range w {
		if job := &j.jobs[g.GlobalRanks()[rank]]; ranks == nil || slices.Contains(ranks, rank) {
			job.Others = append(job.Others, g)
		}
	}
	return w
}

func TestMembersThatShareAGroupNeedNoStore(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		j.keep(j.make(j.store, "pair", 0, 1))
		j.keep(j.make(j.store, "others", 3, 1, 2))
		j.make(nil, "again", 0, 1)
		j.make(nil, "again", 0, 1)
		j.make(nil, "part", 2, 3)
		j.make(nil, "reversed", 2, 1, 3)
		_, err := j.try(1, nil, "shared by none", []int{0, 1, 2}, hang)
		assert.ErrorContains(t, err, "there is no store")
		_, err = j.try(1, nil, "with one rank twice", []int{0, 1, 0}, hang)
		assert.ErrorContains(t, err, "there is no store")
	})
}

func TestAFailedGroupIsPassedOver(t *testing.T) {
	withJobs(t, func(_ *testing.T, j *testJob) {
		failed := j.keep(j.make(j.store, "failed", 0, 1, 2))
		j.keep(j.make(nil, "sound", 0, 1))
		failed.each(func(g *Group) { g.Abort("enough") })
		j.make(nil, "new", 1, 0)
	})
}

func TestAMemberThatLearnsOfTheFailureLateFollowsTheOthers(t *testing.T) {
	j := &testJob{t: t, hosts: 2, store: store.NewMemory()}
	failing := j.keep(j.make(j.store, "failing", 0, 1), 0)
	j.keep(j.make(j.store, "sound", 0, 1))
	time.AfterFunc(brief, func() { failing[1].Abort("enough") })
	j.make(noMeetings{j.store}, "new", 0, 1)
}

func TestAMemberThatHasLeftTheParentBringsTheOthersToTheStore(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		parent := j.keep(j.make(j.store, "parent", 0, 1, 2), 0, 1)
		require.NoError(t, parent[2].Close())
		j.make(j.store, "new", 0, 1, 2)
		together(2, func(rank int) { // those that stayed can still use it
			assert.NoError(t, parent[rank].Do(t.Context(), []Request{Send(zeros(1), 1, 0), Recv(zeros(1), 0, 0)}[rank]))
		})
	})
}

func TestMembersThatFindDifferentParentsMeetInTheStore(t *testing.T) {
	withJobs(t, func(_ *testing.T, j *testJob) {
		first, second := j.make(j.store, "first", 0, 1, 2, 3), j.make(j.store, "second", 0, 1, 2, 3)
		j.keep(first, 0, 3)
		j.keep(second)
		j.make(j.store, "new", 0, 1, 2, 3)

		j.jobs = [4]Job{}
		j.keep(second)
		j.make(nil, "new", 0, 1, 2, 3) // all have counted the one before
	})
}

func TestOldNotesSendNoOneToTheStore(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		j.keep(j.make(j.store, "parent", 0, 1), 0)
		j.make(j.store, "new", 0, 1)

		j.jobs = [4]Job{}
		j.keep(j.make(j.store, "parent", 0, 1))
		together(2, func(rank int) {
			time.Sleep(time.Duration(rank) * 1300 * time.Millisecond) // so that rank 0 looks twice
			g, err := j.try(rank, noMeetings{j.store}, "new", []int{0, 1}, hang)
			require.NoError(t, err)
			assert.NoError(t, g.Close())
		})
	})
}

// noMeetings is a store in which no rank can take its seat.
type noMeetings struct{ store.Store }

func (noMeetings) Add(context.Context, string, int64) (int64, error) { return 0, errors.ErrUnsupported }

func TestDifferentMembersAreAMismatchWhateverTheParents(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		j.keep(j.make(j.store, "pair", 0, 1))
		together(2, func(rank int) {
			_, err := j.try(rank, j.store, "same", [][]int{{0, 1}, {0, 1, 2}}[rank], hang)
			assert.ErrorIs(t, err, backends.ErrMismatch)
		})
	})
}

// The loss is no death, which would be that of every rank in this process.
func TestNoGroupWaitsForAMemberThatTheWorldHasLost(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		all := j.make(j.store, "world", 0, 1, 2, 3)
		all.each(func(g *Group) { j.jobs[g.Rank()].World = g })
		time.AfterFunc(brief, func() {
			all.each(func(g *Group) { g.comm.Abort(backends.Faultf(backends.ErrPeerLost, []int{3}, "rank 3 has left")) })
		})
		for range 2 { // while it waits, and beforehand
			together(2, func(rank int) {
				_, err := j.try(rank, j.store, "with it", []int{3, 0, 1}, time.Hour)
				assertFault(t, err, backends.ErrPeerLost, 0)
			})
		}
		j.make(j.store, "without", 0, 1)
	})
}

func TestAMemberThatTheWorldCouldNotReachMayStillCome(t *testing.T) {
	withJobs(t, func(t *testing.T, j *testJob) {
		j.make(j.store, "world", 0, 1).each(func(g *Group) {
			j.jobs[g.Rank()].World = g
			g.comm.Abort(backends.Faultf(backends.ErrUnreachable, []int{1}, "the link is down"))
		})
		together(2, func(rank int) {
			time.Sleep(time.Duration(rank) * 2 * brief)
			g, err := j.try(rank, j.store, "healed", []int{0, 1}, hang)
			require.NoError(t, err)
			assertUsable(t, g)
			assert.NoError(t, g.Close())
		})
		_, err := j.try(0, j.store, "down again", []int{0, 1}, time.Hour)
		assertFault(t, err, backends.ErrUnreachable, 1)
	})
}
