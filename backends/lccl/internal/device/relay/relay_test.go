package relay_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/backends/lccl"
	"lccl/backends/lccl/internal/device/relay"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

const patience = time.Minute

// A rank drives an engine itself, so that nothing but the engine works on an operation.
type rank struct {
	*gpusim.GPU
	engine gpu.Engine
	stream cuda.Stream
	seq    uint64
}

func connect(t *testing.T, size int, p provider) []*rank {
	gpusim.Load(t, gpusim.Kernels)
	gpusim.CheckLeaks(t)
	backend := lccl.New()
	id, err := backend.NewUniqueID()
	require.NoError(t, err)
	locals := make([]backends.LocalRank, size)
	for r := range locals {
		locals[r].Rank = r
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	hosts, err := backend.NewCommunicators(ctx, backends.Clique{ID: id, Incarnations: make([]backends.Incarnation, size)}, locals)
	require.NoError(t, err)

	ranks, failures := make([]*rank, size), make([]error, size)
	var connecting sync.WaitGroup
	for r, host := range hosts {
		defer host.Close()
		g := gpusim.Use(t, r)
		ranks[r] = &rank{GPU: g, stream: g.NewStream()}
		kernels, err := ptx.Load(g.Device)
		require.NoError(t, err)
		connecting.Go(func() {
			ranks[r].engine, failures[r] = p(ctx, &gpu.Setup{Rank: r, Peers: make([]gpu.Peer, size), Device: g.Device, Kernels: kernels, Host: host.(gpu.Host)})
		})
	}
	connecting.Wait()
	require.NoError(t, errors.Join(failures...))
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		for _, r := range ranks {
			r.engine.Close(ctx)
		}
	})
	return ranks
}

func (r *rank) upload(data []byte) gpu.Span {
	return gpu.Span{Pointer: r.Upload(data), Size: len(data)}
}
func (r *rank) read(s gpu.Span) []byte { return r.Read(s.Pointer, s.Size) }

func (r *rank) enqueue(op gpu.Op) error {
	if op.Stream = r.stream; op.Timeout == 0 {
		op.Timeout = patience
	}
	return r.Do(func() error { return r.engine.Enqueue(&op) })
}

// xor returns the rank's next collective, which is in place.
func (r *rank) xor(s gpu.Span) gpu.Op {
	r.seq++
	return gpu.Op{Kind: backends.AllReduce, DType: backends.Uint8, Reduce: backends.BXor, Seq: r.seq, In: s, Out: s}
}

func batch(messages ...gpu.Message) gpu.Op { return gpu.Op{Kind: backends.Batch, Messages: messages} }

// finish waits for the stream, and returns the engine's failure.
func (r *rank) finish() error {
	defer time.AfterFunc(patience, func() { panic("a stream was never let go") }).Stop()
	return r.FinishOrAbort(r.stream, r.engine)
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func TestALargeTensorNeedsFewLaunchesAndNoWaiting(t *testing.T) {
	for name, tc := range map[string]struct {
		connect provider
		size    int
	}{"default": {relay.Connect, 5<<20 + 3}, "tiny": {relay.ConnectTiny, 300*relay.TinyArea + 3}} {
		t.Run(name, func(t *testing.T) {
			gpusim.Need(t)
			ranks := connect(t, 3, tc.connect)
			want, tensors := make([]byte, tc.size), make([]gpu.Span, len(ranks))
			for i, r := range ranks {
				data := noise(byte(i), tc.size)
				for k, b := range data {
					want[k] ^= b
				}
				tensors[i] = r.upload(data)
			}
			release := ranks[0].Hold(ranks[0].stream)
			before := gpusim.Calls("cuLaunchKernel")
			for i, r := range ranks {
				require.NoError(t, r.enqueue(r.xor(tensors[i])))
			}
			assert.LessOrEqual(t, gpusim.Calls("cuLaunchKernel")-before, 8*len(ranks))

			entries := gpusim.Calls("cuCtxPushCurrent_v2")
			require.Positive(t, entries)
			release()
			for _, r := range ranks {
				r.Must(r.stream.Synchronize)
			}
			assert.Equal(t, entries+len(ranks), gpusim.Calls("cuCtxPushCurrent_v2"), "only the test has entered the driver")
			for i, r := range ranks {
				require.NoError(t, r.finish())
				assert.True(t, bytes.Equal(want, r.read(tensors[i])), "rank %d", i)
			}
			assert.Eventually(t, func() bool {
				stacks := make([]byte, 1<<20)
				return !bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("relay.(*engine)"))
			}, patience, time.Millisecond, "an idle engine has no goroutine")
		})
	}
}

func TestEachEndMayBatchItsMessagesDifferently(t *testing.T) {
	const size = 20*relay.TinyArea + 1
	ranks := connect(t, 2, relay.ConnectTiny)
	there, back := noise(1, size), noise(2, size)
	for _, sendsFirst := range []bool{true, false} {
		got := []gpu.Span{ranks[0].upload(make([]byte, size)), ranks[1].upload(make([]byte, size))}
		require.NoError(t, ranks[0].enqueue(batch(
			gpu.Message{Span: ranks[0].upload(there), Peer: 1, IsSend: true}, gpu.Message{Span: got[0], Peer: 1})))
		first, second := gpu.Message{Span: ranks[1].upload(back), IsSend: true}, gpu.Message{Span: got[1]}
		if !sendsFirst {
			first, second = second, first
		}
		require.NoError(t, ranks[1].enqueue(batch(first)))
		require.NoError(t, ranks[1].enqueue(batch(second)))
		require.NoError(t, errors.Join(ranks[0].finish(), ranks[1].finish()))
		assert.Equal(t, back, ranks[0].read(got[0]))
		assert.Equal(t, there, ranks[1].read(got[1]))
	}
}

func TestAMessageOfAnotherSizeDeliversNothing(t *testing.T) {
	ranks := connect(t, 2, relay.ConnectTiny)
	before := noise(1, 4*relay.TinyArea)
	got := ranks[1].upload(before)
	require.NoError(t, ranks[0].enqueue(batch(gpu.Message{Span: ranks[0].upload(noise(2, 5*relay.TinyArea)), Peer: 1, IsSend: true})))
	require.NoError(t, ranks[1].enqueue(batch(gpu.Message{Span: got})))
	err := ranks[1].finish()
	require.ErrorIs(t, err, backends.ErrMismatch)
	assert.ErrorContains(t, err, "rank 0 sent 640 bytes, rank 1 expected 512")
	assert.Equal(t, before, ranks[1].read(got))
	_ = ranks[0].finish() // it may have sent everything by then
}

func TestAMismatchSparesEarlierCollectives(t *testing.T) {
	ranks := connect(t, 2, relay.ConnectTiny)
	data := noise(1, 5*relay.TinyArea)
	var same, odd []gpu.Span
	for i, r := range ranks {
		// The two agree on every piece but the last.
		same, odd = append(same, r.upload(data)), append(odd, r.upload(data[:len(data)-i]))
		require.NoError(t, r.enqueue(r.xor(same[i])))
		require.NoError(t, r.enqueue(r.xor(odd[i])))
	}
	for i, r := range ranks {
		mismatch, ok := errors.AsType[*gpu.Mismatch](r.finish())
		require.True(t, ok)
		assert.EqualValues(t, 2, mismatch.Seq)
		assert.Equal(t, make([]byte, len(data)), r.read(same[i]))
		assert.Equal(t, data[:len(data)-i], r.read(odd[i]))
		assert.NoError(t, r.enqueue(r.xor(same[i])))
		assert.ErrorIs(t, r.finish(), backends.ErrMismatch)
	}
}

func TestAbortLetsEveryStreamGo(t *testing.T) {
	ranks := connect(t, 3, relay.ConnectTiny)
	data := noise(1, 50*relay.TinyArea)
	tensors := []gpu.Span{ranks[0].upload(data), ranks[1].upload(data)}
	for range 3 {
		for i, tensor := range tensors { // rank 2 never comes
			require.NoError(t, ranks[i].enqueue(ranks[i].xor(tensor)))
		}
	}
	cause := backends.Faultf(backends.ErrAborted, []int{0}, "enough")
	ranks[0].engine.Abort(cause)
	for i, tensor := range tensors {
		assert.ErrorContains(t, ranks[i].finish(), "enough")
		assert.Equal(t, data, ranks[i].read(tensor))
	}
	assert.Equal(t, cause, ranks[0].enqueue(ranks[0].xor(tensors[0])))
}

func TestALateStreamTouchesNoTensorAfterAnAbort(t *testing.T) {
	r := connect(t, 1, relay.ConnectTiny)[0]
	before := noise(1, 100)
	from, to := r.upload(noise(2, 100)), r.upload(before)
	release := r.Hold(r.stream)
	require.NoError(t, r.enqueue(batch(gpu.Message{Span: from, IsSend: true}, gpu.Message{Span: to})))
	time.Sleep(50 * time.Millisecond) // lets the proxy order the copy
	r.engine.Abort(backends.ErrAborted)
	release()
	assert.ErrorIs(t, r.finish(), backends.ErrAborted)
	assert.Equal(t, before, r.read(to))
}

func TestAWaitEndsThoughNoOneWatchesIt(t *testing.T) {
	for name, op := range map[string]func(*rank, gpu.Span) gpu.Op{
		"collective": (*rank).xor,
		"receive":    func(_ *rank, s gpu.Span) gpu.Op { return batch(gpu.Message{Span: s, Peer: 1}) },
	} {
		t.Run(name, func(t *testing.T) {
			r := connect(t, 2, relay.ConnectImpatient)[0]
			lonely := op(r, r.upload(noise(1, 100)))
			lonely.Timeout = 10 * time.Millisecond
			require.NoError(t, r.enqueue(lonely))
			r.Must(r.stream.Synchronize)
			fault, ok := errors.AsType[*backends.Fault](r.finish())
			require.True(t, ok)
			assert.ErrorIs(t, fault, backends.ErrTimeout)
			assert.Equal(t, []int{1}, fault.Ranks)
		})
	}
}

func TestALaunchThatFailsHalfwayFailsAllRanks(t *testing.T) {
	gpusim.Need(t)
	ranks := connect(t, 2, relay.ConnectTiny)
	data := noise(1, 50*relay.TinyArea)
	require.NoError(t, ranks[1].enqueue(ranks[1].xor(ranks[1].upload(data))))
	gpusim.FailCall(t, "cuLaunchKernel", 3, gpusim.OutOfMemory)
	require.ErrorIs(t, ranks[0].enqueue(ranks[0].xor(ranks[0].upload(data))), backends.ErrSystem)
	for _, r := range ranks {
		assert.ErrorContains(t, r.finish(), "cuLaunchKernel")
	}
}

func TestAPeersFailureHoldsTheStreamUntilTheAbort(t *testing.T) {
	ranks := connect(t, 2, relay.ConnectTiny)
	r := ranks[0]
	require.NoError(t, r.enqueue(r.xor(r.upload(noise(1, 100)))))
	ranks[1].engine.Abort(backends.ErrAborted)
	r.CheckHeldUntilAbort(r.stream, r.engine)
}
