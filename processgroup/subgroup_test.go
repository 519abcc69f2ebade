package processgroup

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// onHosts returns a world in s(rank), whose ranks take turns among so many hosts.
func onHosts(t *testing.T, size, hosts int, s func(rank int) store.Store) world {
	w, errs := make(world, size), make([]error, size)
	together(size, func(rank int) {
		getenv := settings(map[string]string{"LCCL_HOST_ID": fmt.Sprint(rank % hosts)})
		w[rank], errs[rank] = New(t.Context(), s(rank), rank, size, Options{Timeout: hang, Getenv: getenv})
	})
	require.NoError(t, errors.Join(errs...))
	t.Cleanup(func() { w.close(t) })
	return w
}

func onTwoHosts(t *testing.T) world {
	s := store.NewMemory()
	return onHosts(t, 5, 2, func(int) store.Store { return s })
}

func (w world) requireSubgroup(t *testing.T, members []int, s store.Store) {
	t.Helper()
	together(len(members), func(rank int) {
		child, err := w[members[rank]].Subgroup(t.Context(), members, s, Options{})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, child.Close()) })
		assert.Equal(t, members, child.GlobalRanks())
		for i, got := range gatherAll(t, child, members[rank]) {
			assert.EqualValues(t, members[i], got)
		}
	})
}

func TestASubgroupNeedsNoStore(t *testing.T) {
	w := onTwoHosts(t)
	for _, members := range [][]int{{4, 0}, {3, 0, 2}, {1}, {0, 1, 2, 3, 4}} {
		for range 2 { // while the first is open
			w.requireSubgroup(t, members, nil)
		}
	}
	w.assertUsable(t)
}

func TestASubgroupIsMadeThoughItsStoreHasGone(t *testing.T) {
	gone, err := store.Open(t.Context(), "file://"+filepath.Join(t.TempDir(), "store"), 0)
	require.NoError(t, err)
	require.NoError(t, gone.Close())
	require.Error(t, gone.Set(t.Context(), "key", nil))
	onTwoHosts(t).requireSubgroup(t, []int{3, 0, 2, 1}, gone)
}

func TestASubgroupAcrossHostsNamesTheAbsentAndCanBeTriedAgain(t *testing.T) {
	w, s, members := onTwoHosts(t), store.NewMemory(), []int{0, 1, 2, 3, 4}
	for _, absent := range []int{0, 2, 3} { // the root of the tree, an inner rank and a leaf
		options := Options{Name: fmt.Sprint("without ", absent), Timeout: 4 * brief}
		w.each(func(g *Group) {
			if g.Rank() != absent {
				_, err := g.Subgroup(t.Context(), members, s, options)
				assertFault(t, err, backends.ErrTimeout, absent)
			}
		})
		options.Timeout = hang
		w.each(func(g *Group) {
			child, err := g.Subgroup(t.Context(), members, s, options)
			require.NoError(t, err)
			assert.Len(t, gatherAll(t, child, g.Rank()), len(members))
			assert.NoError(t, child.Close())
		})
	}
	w.assertUsable(t)
}

func TestMembersFollowOneThatGoesToTheStore(t *testing.T) {
	w, s := onTwoHosts(t), store.NewMemory()
	w.each(func(g *Group) {
		changed := map[string]string{"LCCL_HOST_ID": fmt.Sprint(g.Rank() % 2)}
		if g.Rank() == 3 {
			changed["LCCL_HOST_ID"] = "elsewhere"
		}
		child, err := g.Subgroup(t.Context(), []int{0, 1, 2, 3, 4}, s, Options{Getenv: settings(changed)})
		require.NoError(t, err)
		assert.Len(t, gatherAll(t, child, g.Rank()), 5)
		assert.NoError(t, child.Close())
	})
	w.assertUsable(t)
}

// The first to follow leaves shared memory in which the others are waiting.
func TestMembersOfOneHostAllFollowOneToTheStore(t *testing.T) {
	t.Parallel()
	s := store.NewMemory()
	w := onHosts(t, 4, 1, func(int) store.Store { return s })
	w.each(func(g *Group) {
		time.Sleep(time.Duration(g.Rank()) * brief / 2) // so that rank 0 is the first to look
		changed := map[string]string{"LCCL_HOST_ID": []string{"0", "0", "0", "elsewhere"}[g.Rank()]}
		child, err := g.Subgroup(t.Context(), []int{0, 1, 2, 3}, s, Options{Getenv: settings(changed)})
		require.NoError(t, err)
		assert.Len(t, gatherAll(t, child, g.Rank()), 4)
		assert.NoError(t, child.Close())
	})
}

func TestASubgroupOfAFailedGroup(t *testing.T) {
	w := onTwoHosts(t)
	w.each(func(g *Group) { g.Abort("enough") })
	w.requireSubgroup(t, []int{2, 0}, nil)
	w.requireSubgroup(t, []int{2, 1}, store.NewMemory())
	_, err := w[1].Subgroup(t.Context(), []int{1, 2}, nil, Options{})
	assert.ErrorIs(t, err, backends.ErrAborted)
}

func TestASubgroupDoesNotWaitForAMemberThatIsKnownToBeDead(t *testing.T) {
	w, s := onTwoHosts(t), store.NewMemory()
	w.each(func(g *Group) { g.comm.Abort(backends.Faultf(backends.ErrDied, []int{4}, "rank 4 has died")) })
	together(2, func(rank int) {
		_, err := w[rank].Subgroup(t.Context(), []int{0, 1, 4}, s, Options{Timeout: time.Hour})
		assertFault(t, err, backends.ErrDied, 2)
	})
	w.requireSubgroup(t, []int{0, 1}, s)
}

func TestASubgroupThatFailsLeavesItsParentUsable(t *testing.T) {
	w, s := onTwoHosts(t), store.NewMemory()
	for _, members := range [][]int{nil, {1}, {0, 0}, {0, 5}, {-1, 0}} {
		_, err := w[0].Subgroup(t.Context(), members, nil, Options{})
		assert.ErrorIs(t, err, backends.ErrInvalid)
	}
	for _, members := range [][]int{{0, 2}, {2, 0}, {0, 1}} {
		_, err := w[0].Subgroup(t.Context(), members, s, Options{Timeout: brief})
		assertFault(t, err, backends.ErrTimeout, 1-slices.Index(members, 0))
	}
	w.requireSubgroup(t, []int{0, 2}, s)
	w.assertUsable(t)
}

func TestSubgroupsOfOneNameWithDifferentMembers(t *testing.T) {
	onOneHostAndOnTwo(t, 3, func(t *testing.T, w world, s store.Store) {
		together(2, func(rank int) {
			_, err := w[rank].Subgroup(t.Context(), [][]int{{0, 1}, {0, 1, 2}}[rank], s, Options{Name: "same"})
			assert.ErrorIs(t, err, backends.ErrMismatch)
			assert.ErrorContains(t, err, "rank 1 names [0 1 2]")
		})
		w.assertUsable(t)
	})
}

func TestNoOneWaitsForAMemberThatCannotStart(t *testing.T) {
	onOneHostAndOnTwo(t, 2, func(t *testing.T, w world, s store.Store) {
		w.each(func(g *Group) {
			getenv := settings(map[string]string{"LCCL_HOST_ID": g.getenv("LCCL_HOST_ID"), "LCCL_DEBUG": []string{"maybe", ""}[g.Rank()]})
			_, err := g.Subgroup(t.Context(), []int{0, 1}, s, Options{Getenv: getenv})
			assert.ErrorContains(t, err, `LCCL_DEBUG is "maybe"`)
			if g.Rank() == 1 {
				assertFault(t, err, backends.ErrPeerLost, 0)
			}
		})
		w.requireSubgroup(t, []int{0, 1}, s)
	})
}

func onOneHostAndOnTwo(t *testing.T, size int, test func(*testing.T, world, store.Store)) {
	for hosts := 1; hosts <= 2; hosts++ {
		t.Run(fmt.Sprint(hosts, " hosts"), func(t *testing.T) {
			t.Parallel()
			s := store.NewMemory()
			test(t, onHosts(t, size, hosts, func(int) store.Store { return s }), s)
		})
	}
}
