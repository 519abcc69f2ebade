package nccl

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

// split reverses the order of the ranks.
func (w *world) split(colors ...int) ([]backends.Communicator, error) {
	var splits []backends.Split
	for i, r := range w.ranks {
		splits = append(splits, backends.Split{Parent: r.DeviceCommunicator, Color: colors[i], Key: -i})
	}
	return w.backend.SplitCommunicators(within(w.t, hang), splits)
}

func TestSplit(t *testing.T) {
	for _, c := range []struct {
		name          string
		env           map[string]string
		splits, inits int
	}{
		{"by NCCL", nil, 1, 0},
		{"anew, where NCCL would share an abort flag", map[string]string{"NCCL_COMM_SPLIT_SHARE_RESOURCES": "1"}, 0, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, c.env, 0, 1, 2, 3)
			w.requireSum(w.start(), 46)
			splits, inits := counter("ncclCommSplit", 0), counter("ncclCommInitRankConfig", 0)
			comms, err := w.split(1<<40, backends.NoColor, 0, 1<<40)
			require.NoError(t, err)
			require.Nil(t, comms[1])
			pair, alone := &world{t: t}, &world{t: t}
			pair.add(comms[3], 3)
			pair.add(comms[0], 0)
			alone.add(comms[2], 2)
			w.requireSum(w.start(), 46)

			w.ranks[0].Abort(backends.ErrAborted)
			pair.requireSum(pair.start(), 23)
			alone.requireSum(alone.start(), 12)
			require.Equal(t, []int{c.splits, c.inits}, []int{splits(), inits()})
		})
	}
}

func TestASplitThatFailsOnOneRankLeavesNothing(t *testing.T) {
	w := newWorld(t, nil, 0, 1, 2)
	w.requireSum(w.start(), 33)
	failCalls(t, "ncclCommSplit", 1)
	_, err := w.split(0, 0, backends.NoColor)
	require.ErrorContains(t, err, "ncclCommSplit: unhandled system error")
}

// shrinkPastRank1 leaves out a rank for which the others' kernels are waiting. It
// returns how often rank 0 has then shrunk a communicator, and made one anew.
func shrinkPastRank1(t *testing.T, meanwhile func()) []int {
	w := newWorld(t, nil, 0, 1, 2)
	w.requireSum(w.start(), 33)
	shrinks, inits := counter("ncclCommShrink", 0), counter("ncclCommInitRankConfig", 0)
	w.ranks = []*rank{w.ranks[0], w.ranks[2]}
	stuck := map[*rank]sum{w.ranks[0]: w.ranks[0].launched(t), w.ranks[1]: w.ranks[1].launched(t)}
	meanwhile()

	ctx, comms := within(t, hang), make([]backends.Communicator, 3)
	require.NoError(t, errors.Join(w.each(func(r *rank) error {
		shrunk, err := r.DeviceCommunicator.(backends.Shrinker).Shrink(ctx, []int{1}, hang)
		comms[r.Rank()] = shrunk.Communicator
		return err
	})...))
	survivors := &world{t: t}
	survivors.add(comms[0], 0)
	survivors.add(comms[2], 2)
	for _, err := range w.finish(stuck) {
		require.Error(t, err)
	}
	survivors.requireSum(survivors.start(), 22)
	return []int{shrinks(), inits()}
}

func TestShrinkUsesNCCLs(t *testing.T) {
	require.Equal(t, []int{1, 0}, shrinkPastRank1(t, func() {}))
}

func TestShrinkConnectsAnewIfAnyRankHasLostItsCommunicator(t *testing.T) {
	require.Equal(t, []int{0, 1}, shrinkPastRank1(t, func() { gpusim.NCCL.Call("sim_nccl_fail", 2, remoteError) }))
}

func TestShrinkConnectsAnewOnAnOldNCCL(t *testing.T) {
	if subprocess.Alone(t, "GPUSIM_NCCL_VERSION=22705") {
		require.Equal(t, []int{0, 1}, shrinkPastRank1(t, func() {}))
	}
}
