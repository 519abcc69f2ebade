package peermem_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/backends/lccl"
	"lccl/backends/lccl/internal/device/devwindow"
	"lccl/backends/lccl/internal/device/peermem"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 2 * time.Minute

// A rank drives an engine itself, so that no comparison on the host stands in for the kernel's.
type rank struct {
	*gpusim.GPU
	setup   *gpu.Setup
	windows *devwindow.Windows
	engine  *peermem.Engine
	stream  cuda.Stream
	seq     uint64
}

func together(ranks []*rank, f func(int, *rank) error) []error {
	failures := make([]error, len(ranks))
	var all sync.WaitGroup
	for i, r := range ranks {
		all.Go(func() { failures[i] = f(i, r) })
	}
	all.Wait()
	return failures
}

// gather returns ranks of one process that are yet to connect. The first two share a GPU.
func gather(t *testing.T, size int) (context.Context, []*rank) {
	gpusim.Load(t, gpusim.Kernels)
	gpusim.CheckLeaks(t)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	backend := lccl.New()
	id, err := backend.NewUniqueID()
	require.NoError(t, err)
	locals := make([]backends.LocalRank, size)
	for r := range locals {
		locals[r].Rank = r
	}
	hosts, err := backend.NewCommunicators(ctx, backends.Clique{ID: id, Incarnations: make([]backends.Incarnation, size)}, locals)
	require.NoError(t, err)
	ranks, peers := make([]*rank, size), make([]gpu.Peer, size)
	for i, host := range hosts {
		g := gpusim.Use(t, max(i-1, 0))
		peers[i] = gpu.Peer{UUID: g.UUID}
		kernels, err := ptx.Load(g.Device)
		require.NoError(t, err)
		r := &rank{GPU: g, stream: g.NewStream(), setup: &gpu.Setup{Rank: i, Peers: peers, Device: g.Device, Kernels: kernels, Host: host.(gpu.Host)}}
		ranks[i], r.windows = r, devwindow.New(r.setup)
		t.Cleanup(func() {
			if r.windows.Close(ctx); r.engine != nil {
				r.engine.Close(ctx)
			}
			assert.NoError(t, host.Close())
		})
	}
	return ctx, ranks
}

func tryToConnect(ctx context.Context, ranks []*rank, tuning peermem.Tuning) []error {
	return together(ranks, func(_ int, r *rank) (err error) {
		r.engine, err = peermem.Connect(ctx, r.setup, &tuning, r.windows.Locate)
		return err
	})
}

func connect(t *testing.T, size int, tuning peermem.Tuning) []*rank {
	ctx, ranks := gather(t, size)
	err := errors.Join(tryToConnect(ctx, ranks, tuning)...)
	if gpusim.Real() && errors.Is(err, backends.ErrUnsupported) {
		t.Skip(err)
	}
	require.NoError(t, err)
	return ranks
}

var tiny = peermem.Tuning{Staging: 2304, MinPiece: 32, OneStep: 160, OneStepOverPCIe: 160, Crowd: 1}

func noise(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
	return data
}

// sumOfNoise is the sum of each rank's noise, with the rank as its seed.
func sumOfNoise(ranks, size int) []byte {
	sum := make([]byte, size)
	for r := range ranks {
		for i, b := range noise(r, size) {
			sum[i] += b
		}
	}
	return sum
}

// sum returns the rank's next collective, an all_reduce in place of its noise.
func (r *rank) sum(at cuda.Pointer, size int) *gpu.Op {
	r.Write(at, noise(r.setup.Rank, size))
	r.seq++
	s := gpu.Span{Pointer: at, Size: size}
	return &gpu.Op{
		Kind: backends.AllReduce, DType: backends.Uint8, Reduce: backends.Sum, Seq: r.seq, In: s, Out: s,
		Stream: r.stream, Timeout: patience,
	}
}

func (r *rank) enqueue(op *gpu.Op) { r.Must(func() error { return r.engine.Enqueue(op) }) }

func (r *rank) output(op *gpu.Op) []byte { return r.Read(op.Out.Pointer, op.Out.Size) }

// finish waits for the stream, and returns the engine's failure. As package gpu does, it aborts an engine that has one.
func (r *rank) finish() error { return r.FinishOrAbort(r.stream, r.engine) }

func sums(ranks []*rank, size int) (ops []*gpu.Op) {
	for _, r := range ranks {
		ops = append(ops, r.sum(r.Alloc(size), size))
	}
	return ops
}

func run(ranks []*rank, ops []*gpu.Op) []error {
	for i, r := range ranks {
		r.enqueue(ops[i])
	}
	return together(ranks, func(_ int, r *rank) error { return r.finish() })
}

func checkSums(t *testing.T, ranks []*rank, ops []*gpu.Op) {
	t.Helper()
	require.NoError(t, errors.Join(run(ranks, ops)...))
	want := sumOfNoise(len(ranks), ops[0].Out.Size)
	for i, r := range ranks {
		require.True(t, bytes.Equal(want, r.output(ops[i])), "rank %d has a wrong sum of %d bytes", i, len(want))
	}
}

func TestDefaultTuningAtEverySize(t *testing.T) {
	for size, lengths := range map[int][]int{2: {0, 1, 4<<20 + 5}, 8: {7, 32<<10 + 1, 256 << 10, 256<<10 + 1, 1<<20 + 3}} {
		t.Run(fmt.Sprint("ranks=", size), func(t *testing.T) {
			ranks := connect(t, size, peermem.DefaultTuning)
			for _, length := range lengths {
				checkSums(t, ranks, sums(ranks, length))
			}
		})
	}
}

func TestKernelsNoticeAMismatchAndWriteNothing(t *testing.T) {
	const size = 96
	for name, change := range map[string]func(*gpu.Op){
		"number":    func(op *gpu.Op) { op.Seq++ },
		"kind":      func(op *gpu.Op) { op.Kind, op.Reduce = backends.Broadcast, 0 },
		"dtype":     func(op *gpu.Op) { op.DType = backends.Int8 },
		"reduction": func(op *gpu.Op) { op.Reduce = backends.Max },
		"shape":     func(op *gpu.Op) { op.Shape++ },
		"count":     func(op *gpu.Op) { op.In.Size, op.Out.Size = 1, 1 },
	} {
		t.Run(name, func(t *testing.T) {
			ranks := connect(t, 3, tiny)
			checkSums(t, ranks, sums(ranks, size))
			ops := sums(ranks, size)
			change(ops[2])
			for i, err := range run(ranks, ops) {
				mismatch, ok := errors.AsType[*gpu.Mismatch](err)
				require.True(t, ok && errors.Is(err, backends.ErrMismatch), "rank %d: %v", i, err)
				assert.Equal(t, ops[i].Seq, mismatch.Seq)
				assert.ErrorContains(t, err, "and rank 2 disagree")
				assert.Equal(t, noise(i, size), ranks[i].Read(ops[i].Out.Pointer, size))
			}
		})
	}
}

func TestKernelNamesTheRankThatNeverCame(t *testing.T) {
	ranks := connect(t, 2, tiny)
	op := sums(ranks, 1000)[0]
	op.Timeout = 10 * time.Millisecond
	ranks[0].enqueue(op)
	fault, ok := errors.AsType[*backends.Fault](ranks[0].finish())
	require.True(t, ok)
	assert.ErrorIs(t, fault, backends.ErrTimeout)
	assert.Equal(t, []int{1}, fault.Ranks)
}

func TestAbortEndsAKernelAndLaterOnesTouchNothing(t *testing.T) {
	r, cause := connect(t, 2, tiny)[0], errors.New("enough")
	waiting, later := r.sum(r.Alloc(1000), 1000), r.sum(r.Alloc(1000), 1000)
	waiting.Timeout = time.Hour
	later.In.Pointer, later.Out.Pointer = 4096, 4096 // as if the tensor had been freed
	r.enqueue(waiting)
	r.enqueue(later)
	time.AfterFunc(20*time.Millisecond, func() { r.engine.Abort(cause) })
	assert.Equal(t, cause, r.finish())
}

func TestOneRanksTroubleIsARefusalOnAll(t *testing.T) {
	gpusim.Need(t)
	for _, call := range []string{"cuMemHostAlloc", "cuMemAlloc_v2", "cuCtxEnablePeerAccess"} {
		t.Run(call, func(t *testing.T) {
			ctx, ranks := gather(t, 3)
			gpusim.FailCall(t, call, 1, gpusim.OutOfMemory)
			for _, err := range tryToConnect(ctx, ranks, tiny) {
				assert.ErrorIs(t, err, backends.ErrUnsupported)
				assert.ErrorContains(t, err, "OUT_OF_MEMORY")
			}
		})
	}
}

// newWindow returns where each rank's memory of a new window starts.
func newWindow(t *testing.T, ranks []*rank, size int) []cuda.Pointer {
	starts := make([]cuda.Pointer, len(ranks))
	require.NoError(t, errors.Join(together(ranks, func(i int, r *rank) error {
		window, err := r.windows.NewWindow(t.Context(), r.setup.Host, backends.WindowSpec{DType: backends.Uint8, Count: size})
		if err == nil {
			t.Cleanup(window.Release)
			memory, _ := window.Memory(i)
			for address := range memory.Runs() {
				starts[i] = cuda.Pointer(address)
			}
		}
		return err
	})...))
	return starts
}

func TestAllReduceInWindows(t *testing.T) {
	const size, room = 1003, 2048
	for _, count := range []int{2, 3} {
		t.Run(fmt.Sprint("ranks=", count), func(t *testing.T) {
			ranks := connect(t, count, tiny)
			first, second, plain := newWindow(t, ranks, room), newWindow(t, ranks, room), ranks[0].Alloc(size)
			for _, tc := range []struct {
				offset int
				odd    cuda.Pointer // rank 0's tensor
			}{
				{0, first[0]}, {0, second[0]}, {5, first[0].Add(5)}, {16, first[0]},
				{room - size, first[0].Add(room - size)}, {0, plain},
			} {
				ops := []*gpu.Op{ranks[0].sum(tc.odd, size)}
				for i := 1; i < count; i++ {
					ranks[i].Write(first[i], make([]byte, room))
					ops = append(ops, ranks[i].sum(first[i].Add(tc.offset), size))
				}
				checkSums(t, ranks, ops)
				want := make([]byte, room)
				copy(want[tc.offset:], sumOfNoise(count, size))
				require.Equal(t, want, ranks[1].Read(first[1], room))
			}
		})
	}
}

// These ranks disagree on where the slots are, so staged data would be lost.
func TestAllReduceInAWindowStagesNothing(t *testing.T) {
	const size = 1003
	ctx, ranks := gather(t, 2)
	require.NoError(t, errors.Join(together(ranks, func(i int, r *rank) (err error) {
		tuning := peermem.DefaultTuning
		tuning.OneStep, tuning.Staging, r.setup.Config.MaxChannels = 16, 8192+1024*i, 1
		r.engine, err = peermem.Connect(ctx, r.setup, &tuning, r.windows.Locate)
		return err
	})...))
	starts := newWindow(t, ranks, size)
	checkSums(t, ranks, []*gpu.Op{ranks[0].sum(starts[0], size), ranks[1].sum(starts[1], size)})
}

func TestAKernelThatHasFailedHoldsItsStreamUntilTheAbort(t *testing.T) {
	ranks := connect(t, 2, tiny)
	for i, r := range ranks {
		r.enqueue(r.sum(r.Alloc(100), 100-i))
	}
	for _, r := range ranks {
		r.CheckHeldUntilAbort(r.stream, r.engine)
	}
}
