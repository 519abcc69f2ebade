package nccl

import (
	"errors"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

func TestAFamiliarOperationIsLaunchedByItsCaller(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	sums := map[*rank]sum{}
	for _, r := range w.ranks {
		sums[r] = r.launched(t)
		require.EqualValues(t, unix.Gettid(), gpusim.NCCL.Call("sim_nccl_launcher", r.gpu.Ordinal))
	}
	w.requireSum(sums, 21)
}

// NCCL connects each algorithm at its first use, and picks one by the size.
func TestALaunchOfANewSizeDoesNotBlockItsCaller(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	alone := w.ranks[0].startOf(t, 1<<20)
	launched, err := alone.Launch(20 * time.Millisecond)
	require.NoError(t, err)
	require.False(t, launched)
	w.requireSum(map[*rank]sum{w.ranks[0]: alone, w.ranks[1]: w.ranks[1].startOf(t, 1<<20)}, 21)
}

func TestAbortReleasesACallerThatIsBlockedInALaunch(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	stall(t, "ncclGroupEnd", 0)
	calls, blocked, ended := counter("ncclAllReduce", 0), w.ranks[0].start(t), make(chan error)
	go func() { ended <- blocked.finish() }()
	require.Eventually(t, func() bool { return calls() == 1 }, hang, time.Millisecond)
	w.ranks[0].Abort(backends.ErrAborted)
	require.ErrorIs(t, <-ended, backends.ErrAborted)
}

// A split and a shrink then return success while their job still runs.
func TestCommunicatorsThatDoNotBlock(t *testing.T) {
	if !subprocess.Alone(t, "NCCL_COMM_BLOCKING=0") {
		return
	}
	t.Run("Split", TestSplit)
	t.Run("FailedSplit", TestASplitThatFailsOnOneRankLeavesNothing)
	t.Run("Shrink", TestShrinkUsesNCCLs)
	t.Run("Abort", TestAbortEndsALaunchThatWaitsForAPeer)
	t.Run("LateLaunch", TestAnAbortedOperationOutlastsItsLaunch)
	t.Run("Close", TestCloseAbortsWhatDoesNotFinalize)
}

// message starts a lone send or receive of a byte, which is value to begin with.
func (r *rank) message(t *testing.T, kind backends.Kind, peer int, value byte) sum {
	memory := r.upload(t, []byte{value})
	buffer, err := backends.DeviceMemory(uintptr(memory), 1, backends.Uint8)
	require.NoError(t, err)
	op := &backends.Op{Kind: kind, DType: backends.Uint8, Peer: peer, Launch: &backends.Launch{Stream: backends.Stream(r.stream)}}
	if kind == backends.Send {
		op.In = buffer
	} else {
		op.Out = buffer
	}
	execution, err := r.Start(op)
	require.NoError(t, err)
	return sum{execution.(backends.DeviceExecution), memory}
}

func TestALoneSendThatIsCutShortIsNotReceived(t *testing.T) {
	w := newWorld(t, nil, 0, 1)
	sender, receiver := w.ranks[0], w.ranks[1]
	w.requireSum(map[*rank]sum{
		sender: sender.message(t, backends.Send, 1, 7), receiver: receiver.message(t, backends.Recv, 0, 0),
	}, 7)

	stall(t, "kernel", 0)
	send, receive := sender.message(t, backends.Send, 1, 8), receiver.message(t, backends.Recv, 0, 0)
	for _, s := range []sum{send, receive} {
		launched, err := s.Launch(hang)
		require.NoError(t, err)
		require.True(t, launched)
	}
	awaitCompared(t, send, receive)
	sender.Abort(backends.Faultf(backends.ErrClosed, nil, "leaving"))
	require.Error(t, send.finish())
	receiver.requireHeldUntilItHears(t, receive, backends.ErrPeerLost, 0)
}

func TestAWholeSendOutlastsASenderThatCutsAReceiveShort(t *testing.T) {
	w := newWorld(t, nil, 0, 1, 2)
	sender, receiver, silent := w.ranks[0], w.ranks[1], w.ranks[2]
	for _, peer := range []*rank{receiver, silent} {
		pair := &world{t: t, ranks: []*rank{sender, peer}}
		pair.requireSum(map[*rank]sum{
			sender: sender.message(t, backends.Send, peer.Rank(), 7), peer: peer.message(t, backends.Recv, 0, 0),
		}, 7)
	}

	release := stall(t, "kernel", 1)
	send, receive := sender.message(t, backends.Send, 1, 8), receiver.message(t, backends.Recv, 0, 0)
	_, err := receive.Launch(hang)
	require.NoError(t, err)
	awaitCompared(t, receive)
	require.NoError(t, send.finish())
	unanswered := sender.message(t, backends.Recv, 2, 0)
	sender.Abort(backends.Faultf(backends.ErrClosed, nil, "leaving"))
	require.Error(t, unanswered.finish())
	require.NoError(t, sender.Close())
	release()
	(&world{t: t, ranks: []*rank{receiver}}).requireSum(map[*rank]sum{receiver: receive}, 8)
}

// awaitCompared returns once the host has found that each of the messages matches its other end.
func awaitCompared(t *testing.T, messages ...sum) {
	require.Eventually(t, func() bool {
		compared := true
		for _, m := range messages {
			done, _ := m.Advance(0)
			_, awaited := m.Awaited()
			compared = compared && !done && strings.Contains(awaited, "to which it has been issued")
		}
		return compared
	}, hang, time.Millisecond)
}

// NCCL sees only a broken connection.
func TestALaunchNamesTheRankThatLeftWhileItConnected(t *testing.T) {
	w := newWorld(t, nil, 0, 1, 2)
	require.NoError(t, errors.Join(w.connect(hang)...))
	first := w.ranks[0].start(t)
	launched, err := first.Launch(20 * time.Millisecond)
	require.NoError(t, err)
	require.False(t, launched)
	require.NoError(t, w.ranks[2].Close())
	time.Sleep(100 * time.Millisecond) // for NCCL to notice first, which either order must survive
	requireFaults(t, []error{first.finish()}, backends.ErrPeerLost, "rank 2", 2)
}

func TestAPairConnectsWithTheLongestTimeout(t *testing.T) {
	w, memory := connectedPair(t, 1)
	require.NoError(t, errors.Join(w.each(func(r *rank) error {
		op := towardsRank0(r.Rank(), bytesAt(t, memory[r.Rank()], 1))
		op.Launch = &backends.Launch{Timeout: math.MaxInt64}
		return r.run(op, nil)
	})...))
	require.Equal(t, []byte{2}, w.ranks[0].gpu.Read(memory[0], 1))
}
