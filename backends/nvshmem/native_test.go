package nvshmem_test

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/gpusim"
)

const (
	native = "LCCL_NVSHMEM_NATIVE=1"
	// fourTeams lets each process be in that many.
	fourTeams = "NVSHMEM_MAX_TEAMS=320"
	inUse     = ", native collectives"
)

func everywhere(variables ...string) func(int) []string {
	return func(int) []string { return variables }
}

// nativeCalls counts the collectives that this process has asked of the double.
func nativeCalls() int { return int(gpusim.NVSHMEM.Call("sim_nvshmem_collectives")) }

func TestWhichCollectivesAreNative(t *testing.T) {
	gpusim.Need(t)
	job{size: 3, env: func(rank int) []string { return append(onTwoNodes(rank), native) }}.run(t, func(r *rank) {
		g := r.connected("all")
		require.Contains(t, g.String(), inUse)
		one, three := r.tensor(ramp(1, 0, 0)), r.tensor(ramp(3, 0, 0))
		floats, err := backends.DeviceMemory(uintptr(r.Upload(make([]byte, 24))), 3, backends.Float64)
		require.NoError(t, err)
		deterministic := &backends.Launch{Stream: backends.Stream(r.stream), Deterministic: true}
		for i, c := range []struct {
			op    backends.Op
			calls int
		}{
			{barrier, 1},
			{backends.Op{Kind: backends.Broadcast, Peer: 1, In: one, Out: one}, 1},
			{backends.Op{Kind: backends.AllGather, In: one, Out: three}, 1},
			{backends.Op{Kind: backends.AllToAll, In: r.tensor(ramp(3, 0, 0)), Out: three}, 1},
			{backends.Op{Kind: backends.ReduceScatter, Reduce: backends.BXor, In: three, Out: one}, 1},
			{backends.Op{Kind: backends.AllReduce, Reduce: backends.Max, In: three, Out: three}, 1},
			{backends.Op{Kind: backends.AllReduce, Reduce: backends.Sum, In: floats, Out: floats}, 1},
			{backends.Op{Kind: backends.AllReduce, Reduce: backends.Sum, In: floats, Out: floats, Launch: deterministic}, 0},
			{backends.Op{Kind: backends.AllReduce, Reduce: backends.Max, In: floats, Out: floats}, 0},
			{backends.Op{Kind: backends.AllReduce, Reduce: backends.Avg, In: three, Out: three}, 0},
		} {
			before := nativeCalls()
			g.do(c.op)
			require.Equal(t, c.calls, nativeCalls()-before, "case %d", i)
		}
		g.checkRing(2000)
	})
}

func TestNativeCollectivesOnASharedGPU(t *testing.T) {
	gpusim.Need(t)
	for mps, want := range map[string]string{"": "no native collectives (rank 0: NVSHMEM has none on a GPU that is shared", "1": inUse} {
		t.Run("MPS="+mps, func(t *testing.T) {
			job{size: 2, env: everywhere(native, "GPUSIM_DEVICES=1", "GPUSIM_NVSHMEM_MPS="+mps)}.run(t, func(r *rank) {
				g := r.connected("all")
				require.Contains(t, g.String(), want)
				g.checkSum(5)
				require.Equal(t, mps != "", nativeCalls() > 0)
			})
		})
	}
}

func TestRanksThatDifferInWantingNativeCollectivesAreRefused(t *testing.T) {
	job{size: 2, env: onlyOn(1, native)}.run(t, func(r *rank) {
		require.ErrorContains(t, r.group("all").Connect(r.ctx), "only one of rank 0 and rank 1 has LCCL_NVSHMEM_NATIVE=1")
	})
}

// Rank 0 has the usual limit, and the others a higher one.
func TestTeamsStayWithinNVSHMEMsLimitAndAreUsedAgain(t *testing.T) {
	gpusim.Need(t)
	env := func(rank int) []string { return []string{native, fourTeams}[:min(1+rank, 2)] }
	job{size: 3, env: env}.run(t, func(r *rank) {
		first, second := r.connected("first"), r.connected("second")
		require.Contains(t, first.String(), inUse)
		require.Contains(t, second.String(), "no native collectives (another team needs NVSHMEM_MAX_TEAMS=192)")
		first.checkSum(10)
		second.checkSum(10)
		require.Equal(t, 1, nativeCalls())

		first.close()
		third := r.connected("third")
		require.Contains(t, third.String(), inUse)
		third.checkSum(10)
	})
}

// The pairs leave the ranks with different parts of their heaps in use.
func TestSubgroupsHaveTeamsOfTheirOwn(t *testing.T) {
	gpusim.Need(t)
	job{size: 3, env: everywhere(native, fourTeams)}.run(t, func(r *rank) {
		groups := []*group{r.connected("all")}
		for i, members := range [][]int{{0, 1}, {2, 0}, {1, 2}} {
			if slices.Contains(members, r.me) {
				groups = append(groups, r.connected(fmt.Sprint(i), members...))
			}
		}
		for _, g := range groups {
			require.Contains(t, g.String(), inUse)
			g.checkSum(5000)
		}
	})
}

// stalled starts op, which cannot be launched yet, and waits until it names the rank that is late.
func (g *group) stalled(op backends.Op, late int) backends.Execution {
	e, err := g.start(op)
	require.NoError(g.r.T, err)
	require.Eventually(g.r.T, func() bool {
		launched, err := e.Launch(10 * time.Millisecond)
		ranks, _ := e.Awaited()
		return !launched && err == nil && slices.Equal(ranks, []int{late})
	}, hang, time.Millisecond)
	return e
}

// Rank 1 has issued the operation, so the comparison of the ranks finds no one late.
func TestANativeCollectiveWaitsForALateStreamOutsideNVSHMEM(t *testing.T) {
	gpusim.Need(t)
	job{size: 2, env: everywhere(native)}.run(t, func(r *rank) {
		g := r.connected("all")
		op, want := g.sum(10)
		release := func() {}
		if r.me == 1 {
			release = r.Hold(r.stream)
		}
		e := g.stalled(op, 1)
		require.Eventually(t, func() bool {
			_, _ = e.Advance(10 * time.Millisecond) // a failure would show in the words
			ranks, words := e.Awaited()
			return slices.Equal(ranks, []int{1}) && (r.me == 1 || words == "rank 1 to reach it on the GPU")
		}, hang, time.Millisecond)
		require.Zero(t, nativeCalls())
		r.meet("waiting")
		release()
		require.NoError(t, finish(e))
		require.Equal(t, want, r.values(op.Out))
	})
}

// Operations are compared in order, so an earlier one that is left unattended leaves the meeting alone to notice.
func TestRanksThatDifferLaunchNoNativeCollective(t *testing.T) {
	gpusim.Need(t)
	job{size: 2, env: everywhere(native)}.run(t, func(r *rank) {
		g := r.connected("all")
		var started []backends.DeviceExecution
		for i, reduce := range []backends.ReduceOp{backends.Avg, []backends.ReduceOp{backends.Min, backends.Max}[r.me]} {
			op, _ := g.sum(10)
			op.Reduce = reduce
			e, err := g.start(op)
			require.NoError(t, err)
			launched, err := e.Launch(200 * time.Millisecond)
			require.NoError(t, err)
			require.Equal(t, i == 0, launched)
			started = append(started, e)
		}
		r.meet("held")
		_ = finish(started[0]) // the failure may overtake it
		requireFault(t, finish(started[1]), backends.ErrMismatch, 0, 1)
		r.Must(r.stream.Synchronize) // before the tensors are freed
		require.Zero(t, nativeCalls())
	})
}

func TestADeathBeforeANativeCollectiveLeavesNothingRunning(t *testing.T) {
	gpusim.Need(t)
	job{size: 3, killed: 1, env: everywhere(native, fourTeams)}.run(t, func(r *rank) {
		g := r.connected("all")
		g.checkSum(10)
		if r.me == 1 {
			r.meet("waiting")
			require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
			time.Sleep(hang)
		}
		op, _ := g.sum(10)
		e := g.stalled(op, 1)
		r.meet("waiting")
		requireFault(t, finish(e), backends.ErrPeerLost, 1)
		require.Equal(t, 1, nativeCalls())

		shrunk, err := g.DeviceCommunicator.(backends.Shrinker).Shrink(r.ctx, nil, hang)
		require.NoError(t, err)
		defer shrunk.Communicator.Close()
		(&group{DeviceCommunicator: shrunk.Communicator.(backends.DeviceCommunicator), r: r}).checkSum(10)
		require.Equal(t, 2, nativeCalls())
	})
}

// The survivor's kernel never ends.
func TestADeathInsideANativeCollectiveIsAnErrorThatEndsTheWorld(t *testing.T) {
	gpusim.Need(t)
	env := func(rank int) []string { return []string{native, "GPUSIM_NVSHMEM_FAIL=collective"}[:1+rank] }
	job{size: 2, killed: 1, env: env}.run(t, func(r *rank) {
		g := r.connected("all")
		var alone *group
		if r.me == 0 {
			alone = r.group("alone", 0)
		}
		g.checkSum(10)
		op, _ := g.sum(10)
		requireFault(t, g.try(op), backends.ErrPeerLost, 1)
		require.Equal(t, 2, nativeCalls())
		r.Must(r.stream.Synchronize)
		require.Equal(t, ramp(10, -1, 0), r.values(op.Out))
		g.close()
		require.ErrorContains(t, alone.Connect(r.ctx), "NVSHMEM cannot be used again in this process")
	})
}
