package nccl

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

func TestRanksThatShareAGPUAreRefused(t *testing.T) {
	// One process has one NCCL_HOSTID, and this version does not know the other variable.
	w := newWorld(t, map[string]string{"NCCL_HOSTID": "a", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}, 0, 1, 1)
	requireFaults(t, w.connect(hang), backends.ErrUnsupported, "ranks 1 and 2 share a GPU", 1)
}

func TestANewNCCLMayShareAGPU(t *testing.T) {
	if subprocess.Alone(t, "GPUSIM_NCCL_VERSION=23000", "NCCL_MULTI_RANK_GPU_ENABLE=1") {
		w := newWorld(t, map[string]string{"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, 1, 1)
		w.requireSum(w.start(), 22)
	}
}

func TestAFailedInitNamesItsRank(t *testing.T) {
	w := newWorld(t, nil, 0, 1, 2)
	failCalls(t, "ncclCommInitRankConfig", 1)
	requireFaults(t, w.connect(hang), backends.ErrSystem, "ncclCommInitRankConfig: unhandled system error", 1)
}

func TestAnInitThatNeverEndsTimesOut(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	stall(t, "ncclCommInitRankConfig", 1)
	for _, err := range w.connect(time.Second) {
		require.ErrorIs(t, err, backends.ErrTimeout)
	}
}

func TestAPeerDiesDuringInit(t *testing.T) {
	w := &world{t: t, backend: newBackend(t)}
	id, err := hex.DecodeString(subprocess.Role())
	require.NoError(t, err)
	me := 1
	if len(id) == 0 {
		me = 0
		id, err = w.backend.NewUniqueID()
		require.NoError(t, err)
		peer, err := subprocess.Rerun(t, hex.EncodeToString(id), nil)
		require.NoError(t, err)
		t.Cleanup(func() {
			output, err := peer.Wait(hang)
			require.ErrorContains(t, err, "killed", output)
		})
	} else {
		stall(t, "ncclCommInitRankConfig", me)
		go func(inits func() int) {
			for inits() == 0 {
				time.Sleep(time.Millisecond)
			}
			_ = unix.Kill(os.Getpid(), unix.SIGKILL) // it does not return
		}(counter("ncclCommInitRankConfig", me))
	}
	comms, err := w.backend.NewCommunicators(within(t, hang), backends.Clique{ID: id, Incarnations: []backends.Incarnation{1, 2}},
		[]backends.LocalRank{{Rank: me, Config: backends.Config{Device: me}}})
	require.NoError(t, err)
	w.add(comms[0], me)
	requireFaults(t, w.connect(hang), backends.ErrPeerLost, "rank 1", 1)
}

func TestAnAsynchronousErrorFailsEveryRank(t *testing.T) {
	for _, c := range []struct {
		result int
		class  error
		words  string
	}{
		{systemError, backends.ErrSystem, "on rank 1, with GPU 1: NCCL: unhandled system error; NCCL's last warning: "},
		{remoteError, backends.ErrPeerLost, "rank 1 was told by NCCL: remote process exited"},
	} {
		t.Run(c.class.Error(), func(t *testing.T) {
			w := newWorld(t, nil, 0, 1, 2)
			w.requireSum(w.start(), 33)
			absent := w.ranks[2]
			w.ranks = w.ranks[:2]
			sums := map[*rank]sum{w.ranks[0]: w.ranks[0].launched(t), w.ranks[1]: w.ranks[1].launched(t)}
			gpusim.NCCL.Call("sim_nccl_fail", 1, c.result)
			for _, err := range w.finish(sums) {
				require.ErrorIs(t, err, c.class)
				require.ErrorContains(t, err, c.words)
			}
			require.Eventually(t, func() bool { return errors.Is(absent.Err(), c.class) }, hang, time.Millisecond)
			for _, r := range w.ranks {
				r.gpu.Must(r.stream.Synchronize) // the kernels have been ended
			}
		})
	}
}

func TestARefusedCallFailsEveryRank(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	failCalls(t, "ncclAllReduce", 1)
	requireFaults(t, w.finish(w.start()), backends.ErrSystem, "unhandled system error", 1)
}

func TestAnOperationIsNotLaunchedWhileInProgress(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	release := stall(t, "ncclGroupEnd", 0)
	sums := map[*rank]sum{w.ranks[0]: w.ranks[0].startOf(t, 2), w.ranks[1]: w.ranks[1].startOf(t, 2)}
	launched, err := sums[w.ranks[0]].Launch(20 * time.Millisecond)
	require.NoError(t, err)
	require.False(t, launched)
	release()
	w.requireSum(sums, 21)
}

func TestAbortEndsALaunchThatWaitsForAPeer(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	require.NoError(t, errors.Join(w.connect(hang)...))
	aborts, first := counter("ncclCommAbort", 0), w.ranks[0].start(t)
	launched, err := first.Launch(20 * time.Millisecond)
	require.NoError(t, err)
	require.False(t, launched)
	w.ranks[0].Abort(backends.ErrAborted)
	require.ErrorIs(t, first.finish(), backends.ErrAborted)
	require.Eventually(t, func() bool { return aborts() == 1 }, hang, time.Millisecond)
}

func TestAnAbortedOperationOutlastsItsLaunch(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	release, launches := stall(t, "launch", 0), counter("launch", 0)
	sum := w.ranks[0].startOf(t, 2)
	launched, err := sum.Launch(20 * time.Millisecond)
	require.NoError(t, err)
	require.False(t, launched)
	require.Eventually(t, func() bool { return launches() == 1 }, hang, time.Millisecond)

	w.ranks[0].Abort(backends.ErrAborted)
	var released atomic.Bool
	time.AfterFunc(100*time.Millisecond, func() {
		released.Store(true)
		release()
	})
	require.ErrorIs(t, sum.finish(), backends.ErrAborted)
	require.True(t, released.Load(), "the caller may now free memory that a kernel is yet to use")
}

func TestWhatAnAbortedPeerLetsEndIsNotASuccess(t *testing.T) {
	for name, c := range map[string]struct{ cause, class error }{
		"abort":   {backends.Faultf(backends.ErrAborted, []int{1}, "rank 1 lost heart"), backends.ErrAborted},
		"leaving": {backends.Faultf(backends.ErrClosed, nil, "leaving"), backends.ErrPeerLost},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, nil, 0, 1)
			w.requireSum(w.start(), 21)
			stall(t, "kernel", 1)
			sums := map[*rank]sum{}
			for _, r := range w.ranks { // only a kernel that is on its stream can spoil a peer's
				sums[r] = r.launched(t)
			}
			require.Eventually(t, func() bool {
				compared := true
				for _, s := range sums {
					done, _ := s.Advance(0)
					_, awaited := s.Awaited()
					compared = compared && !done && strings.Contains(awaited, "no rank is known to be late")
				}
				return compared
			}, hang, time.Millisecond)

			deceived, quitter := w.ranks[0], w.ranks[1]
			quitter.Abort(c.cause)
			require.Error(t, sums[quitter].finish())
			deceived.requireHeldUntilItHears(t, sums[deceived], c.class, 1)
		})
	}
}

// requireHeldUntilItHears is for a rank that another's abort has let finish an operation, and that has not looked for news since.
func (r *rank) requireHeldUntilItHears(t *testing.T, s sum, class error, culprit int) {
	t.Helper()
	require.False(t, r.gpu.Finishes(r.stream, 100*time.Millisecond), "the stream has gone on with junk")
	requireFaults(t, []error{s.finish()}, class, fmt.Sprint("rank ", culprit), culprit)
	r.gpu.Must(r.stream.Synchronize)
	require.Equal(t, []byte{0xFF}, r.gpu.Read(s.memory, 1))
}

func TestCloseFinalizes(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	finalized := counter("ncclCommFinalize", 0)
	require.NoError(t, w.ranks[0].Close())
	require.Eventually(t, func() bool { return finalized() == 1 }, hang, time.Millisecond)
}

func TestCloseAbortsWhatDoesNotFinalize(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	stall(t, "ncclCommFinalize", 0)
	aborts := counter("ncclCommAbort", 0)
	require.NoError(t, w.ranks[0].Close())
	require.Eventually(t, func() bool { return aborts() == 1 }, hang, time.Millisecond)
}

func TestCloseAbortsWhatCannotBeDestroyed(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	failCalls(t, "ncclCommDestroy", 0)
	before := gpusim.NCCL.Call("sim_nccl_live")
	require.NoError(t, w.ranks[0].Close())
	require.Eventually(t, func() bool { return gpusim.NCCL.Call("sim_nccl_live") == before-1 }, hang, time.Millisecond)
}

// The root's kernel ends by itself, so only the confirmation can say who is late.
func TestARankThatHasNotConfirmedIsAwaited(t *testing.T) {
	w, memory := connectedPair(t, 1)
	start := func(r *rank) sum {
		buffer, err := backends.DeviceMemory(uintptr(memory[r.Rank()]), 1, backends.Uint8)
		require.NoError(t, err)
		r.seq++
		execution, err := r.Start(&backends.Op{
			Kind: backends.Broadcast, DType: backends.Uint8, Seq: r.seq, In: buffer, Out: buffer,
			Launch: &backends.Launch{Stream: backends.Stream(r.stream)},
		})
		require.NoError(t, err)
		return sum{execution.(backends.DeviceExecution), memory[r.Rank()]}
	}
	release, root, other := stall(t, "kernel", 1), w.ranks[0], w.ranks[1]
	sums := map[*rank]sum{root: start(root), other: start(other)}
	require.Eventually(t, func() bool {
		_, _ = sums[other].Advance(0)
		done, _ := sums[root].Advance(0)
		late, words := sums[root].Awaited()
		_, others := sums[other].Awaited()
		compared := strings.Contains(others, "no rank is known to be late")
		return !done && compared && slices.Equal(late, []int{1}) && strings.Contains(words, "rank 1")
	}, hang, time.Millisecond)
	require.False(t, root.gpu.Finishes(root.stream, 100*time.Millisecond))
	_, _ = sums[root].Advance(0)
	late, _ := sums[root].Awaited()
	require.Equal(t, []int{1}, late)
	release()
	w.requireSum(sums, 1)
}
