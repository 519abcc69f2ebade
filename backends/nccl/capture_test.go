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
	"lccl/internal/subprocess"
)

// capture returns each rank's graph of a collective in place, on the first count bytes of its memory.
func (w *world) capture(op backends.Op, memory []cuda.Pointer, count int) []*gpusim.Graph {
	graphs, errs := w.tryCapture(op, memory, count)
	require.NoError(w.t, errors.Join(errs...))
	return graphs
}

func (w *world) tryCapture(op backends.Op, memory []cuda.Pointer, count int) ([]*gpusim.Graph, []error) {
	graphs := make([]*gpusim.Graph, len(w.ranks))
	return graphs, w.each(func(r *rank) error {
		buffer, err := backends.DeviceMemory(uintptr(memory[r.Rank()]), count, backends.Uint8)
		if err != nil {
			return err
		}
		own := op
		own.DType, own.In, own.Out = backends.Uint8, buffer, buffer
		graphs[r.Rank()] = r.gpu.Record(r.stream, func() { err = r.run(own, nil) })
		return err
	})
}

// connectedPair returns two ranks that are connected, and size bytes for each, of its rank plus one.
func connectedPair(t *testing.T, size int) (w *world, memory []cuda.Pointer) {
	w = newWorld(t, nil, 0, 1)
	w.requireSum(w.start(), 21)
	for i, r := range w.ranks {
		memory = append(memory, r.upload(t, bytes.Repeat([]byte{byte(i + 1)}, size)))
	}
	return w, memory
}

var (
	allReduce = backends.Op{Kind: backends.AllReduce, Reduce: backends.Sum}
	broadcast = backends.Op{Kind: backends.Broadcast}
)

func TestReplaysMixWithOtherOperations(t *testing.T) {
	w, memory := connectedPair(t, 1)
	graphs := w.capture(allReduce, memory, 1)
	require.Equal(t, []byte{1}, w.ranks[0].gpu.Read(memory[0], 1), "a capture runs nothing")
	for _, want := range []byte{3, 6, 12} {
		for i, r := range w.ranks {
			graphs[i].Replay(r.stream)
		}
		w.requireSum(w.start(), 21)
		for i, r := range w.ranks {
			require.Equal(t, []byte{want}, r.gpu.Read(memory[i], 1))
		}
	}
}

func TestRanksThatReplayDifferentGraphsWriteWithinTheirBuffers(t *testing.T) {
	const short, long = 8, 64
	w, memory := connectedPair(t, long)
	shortGraphs, longGraphs := w.capture(broadcast, memory, short), w.capture(broadcast, memory, long)
	root, other := w.ranks[0], w.ranks[1]
	longGraphs[0].Replay(root.stream)
	shortGraphs[1].Replay(other.stream)
	root.gpu.Must(root.stream.Synchronize)
	other.gpu.Must(other.stream.Synchronize)
	require.Equal(t, bytes.Repeat([]byte{2}, long-short), other.gpu.Read(memory[1].Add(short), long-short))
}

// PyTorch's own NCCL backend shares the library, which then keeps its default of registering buffers.
func TestACaptureIsRefusedOnceNCCLRegistersBuffersUnasked(t *testing.T) {
	gpusim.Need(t, gpusim.NCCL)
	if !subprocess.Alone(t) {
		return
	}
	w, memory := connectedPair(t, 1)
	gpusim.NCCL.Call("sim_nccl_capture_elsewhere")
	_, errs := w.tryCapture(allReduce, memory, 1)
	requireFaults(t, errs, backends.ErrUnsupported, "start the job with NCCL_GRAPH_REGISTER=0")
	w.requireSum(w.start(), 21)
}

func TestAUserMayChooseToRegisterBuffers(t *testing.T) {
	gpusim.Need(t, gpusim.NCCL)
	if subprocess.Alone(t, "NCCL_GRAPH_REGISTER=1") {
		TestReplaysMixWithOtherOperations(t)
	}
}

// NCCL's abort and finalize both wait until the graphs are gone.
func TestAGraphOutlastsItsAbortedCommunicator(t *testing.T) {
	w, memory := connectedPair(t, 1)
	graphs, alone := w.capture(allReduce, memory, 1), w.ranks[0]
	aborts := counter("ncclCommAbort", 0)
	graphs[0].Replay(alone.stream)
	alone.Abort(backends.ErrAborted)
	alone.gpu.Must(alone.stream.Synchronize)
	require.Eventually(t, func() bool { return aborts() == 1 }, hang, time.Millisecond)
	graphs[0].Replay(alone.stream)
	alone.gpu.Must(alone.stream.Synchronize)
	require.NoError(t, alone.Close())
}
