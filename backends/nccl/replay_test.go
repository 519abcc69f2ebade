package nccl

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

// run issues op on the rank's stream, and waits until it has ended or is in the graph.
func (r *rank) run(op backends.Op, failing func(error)) error {
	launch := backends.Launch{Stream: backends.Stream(r.stream), Failing: failing}
	if op.Launch != nil {
		launch.Messages, launch.Timeout = op.Launch.Messages, op.Launch.Timeout
	}
	if op.Launch = &launch; op.Kind.IsCollective() {
		r.seq++
		op.Seq = r.seq
	}
	execution, err := r.Start(&op)
	if err != nil {
		return err
	}
	return sum{DeviceExecution: execution.(backends.DeviceExecution)}.finish()
}

// runAndCapture returns each rank's graph of an operation, which has also run once.
func (w *world) runAndCapture(opOf func(*rank) backends.Op, failing func(*rank, error)) []*gpusim.Graph {
	graphs := make([]*gpusim.Graph, len(w.ranks))
	require.NoError(w.t, errors.Join(w.each(func(r *rank) error {
		err := r.run(opOf(r), nil)
		if err == nil {
			graphs[r.Rank()] = r.gpu.Record(r.stream, func() { err = r.run(opOf(r), func(cause error) { failing(r, cause) }) })
		}
		return err
	})...))
	return graphs
}

func bytesAt(t *testing.T, memory cuda.Pointer, size int) backends.Buffer {
	buffer, err := backends.DeviceMemory(uintptr(memory), size, backends.Uint8)
	require.NoError(t, err)
	return buffer
}

// towardsRank0 returns a rank's end of a message from rank 1.
func towardsRank0(rank int, b backends.Buffer) backends.Op {
	if rank == 0 {
		return backends.Op{Kind: backends.Recv, DType: backends.Uint8, Peer: 1, Out: b}
	}
	return backends.Op{Kind: backends.Send, DType: backends.Uint8, Peer: 0, In: b}
}

// Rank 0's host is held up for as long as the test likes, as that of a stopped or cut-off process is.
func TestAReplayThatAnAbortedPeerLetsEndIsHeld(t *testing.T) {
	const size = 100
	for name, opOf := range map[string]func(rank int, b backends.Buffer) backends.Op{
		"AllReduce": func(_ int, b backends.Buffer) backends.Op {
			return backends.Op{Kind: backends.AllReduce, DType: backends.Uint8, Reduce: backends.Sum, In: b, Out: b}
		},
		"Message": towardsRank0,
		"Batch": func(rank int, b backends.Buffer) backends.Op {
			return backends.Op{Kind: backends.Batch, Launch: &backends.Launch{Messages: []backends.Op{towardsRank0(rank, b)}}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			w, memory := connectedPair(t, size)
			deceived, quitter := w.ranks[0], w.ranks[1]
			told := make(chan error)
			graphs := w.runAndCapture(func(r *rank) backends.Op { return opOf(r.Rank(), bytesAt(t, memory[r.Rank()], size)) },
				func(r *rank, cause error) {
					if r == deceived {
						told <- cause
					}
				})
			stall(t, "kernel", 1)
			begun := []func() int{counter("kernel", 0), counter("kernel", 1)}
			graphs[0].Replay(deceived.stream)
			graphs[1].Replay(quitter.stream)
			require.Eventually(t, func() bool { return begun[0]() > 0 && begun[1]() > 0 }, hang, time.Millisecond)
			quitter.Abort(backends.Faultf(backends.ErrAborted, []int{1}, "rank 1 lost heart"))
			quitter.gpu.Must(quitter.stream.Synchronize)

			wentOn := deceived.gpu.Finishes(deceived.stream, 200*time.Millisecond)
			requireFaults(t, []error{<-told}, backends.ErrAborted, "rank 1", 1)
			require.False(t, wentOn, "the stream has gone on with junk")
			deceived.gpu.Must(deceived.stream.Synchronize)
			require.Equal(t, bytes.Repeat([]byte{0xFF}, size), deceived.gpu.Read(memory[0], size))
		})
	}
}

// A rank that leaves in good order announces no failure, so only the message's checksum tells.
func TestASenderThatLeavesInTheMiddleOfAReplayIsNamed(t *testing.T) {
	const size = 100
	w, memory := connectedPair(t, size)
	deceived, quitter := w.ranks[0], w.ranks[1]
	told := make(chan error, 1)
	graphs := w.runAndCapture(func(r *rank) backends.Op { return towardsRank0(r.Rank(), bytesAt(t, memory[r.Rank()], size)) },
		func(r *rank, cause error) {
			if r == deceived {
				told <- cause
			}
		})
	stall(t, "kernel", 1)
	begun := counter("kernel", 1)
	graphs[0].Replay(deceived.stream)
	graphs[1].Replay(quitter.stream)
	require.Eventually(t, func() bool { return begun() > 0 }, hang, time.Millisecond)
	require.NoError(t, quitter.Close())
	requireFaults(t, []error{<-told}, backends.ErrPeerLost, "rank 1", 1)
	deceived.gpu.Must(deceived.stream.Synchronize)
	require.Equal(t, bytes.Repeat([]byte{0xFF}, size), deceived.gpu.Read(memory[0], size))
}

// The checksums of messages count them, and must do so in the order in which NCCL matches them.
func TestMessagesAreReplayedOnSeveralStreams(t *testing.T) {
	const size = 100
	w, memory := connectedPair(t, 2*size)
	var graphs [2][]*gpusim.Graph
	for i := range graphs {
		graphs[i] = w.runAndCapture(func(r *rank) backends.Op {
			return towardsRank0(r.Rank(), bytesAt(t, memory[r.Rank()].Add(i*size), size))
		}, func(_ *rank, cause error) { t.Error(cause) })
	}
	receiver, sender := w.ranks[0], w.ranks[1]
	want := append(bytes.Repeat([]byte{7}, size), bytes.Repeat([]byte{8}, size)...)
	sender.gpu.Write(memory[1], want)
	other, release := sender.gpu.NewStream(), sender.gpu.Hold(sender.stream)
	graphs[0][1].Replay(sender.stream)
	graphs[1][1].Replay(other)
	graphs[0][0].Replay(receiver.stream)
	graphs[1][0].Replay(receiver.stream)
	require.False(t, sender.gpu.Finishes(other, 50*time.Millisecond))
	release()
	receiver.gpu.Must(receiver.stream.Synchronize)
	require.Equal(t, want, receiver.gpu.Read(memory[0], 2*size))
}
