package nccl

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

// hang is how long anything may take before it counts as never ending.
const hang = time.Minute

// Results of NCCL's, to inject.
const (
	systemError = 2
	remoteError = 6
)

// A world is ranks in this process, over the double.
type world struct {
	t       *testing.T
	backend backends.DeviceBackend
	ranks   []*rank
}

type rank struct {
	backends.DeviceCommunicator
	gpu    *gpusim.GPU
	stream cuda.Stream
	seq    uint64
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// newBackend also fails a test that leaves anything of CUDA's or NCCL's behind.
func newBackend(t *testing.T) backends.DeviceBackend {
	gpusim.Need(t, gpusim.Kernels, gpusim.NCCL)
	gpusim.CheckLeaks(t)
	t.Cleanup(func() {
		require.Eventually(t, func() bool { return gpusim.NCCL.Call("sim_nccl_live") == 0 }, hang, time.Millisecond)
	})
	backend := New()
	t.Cleanup(backend.Destroy)
	return backend
}

// newWorld has a rank on each device, not yet connected.
func newWorld(t *testing.T, env map[string]string, devices ...int) *world {
	return newWorldWith(t, backends.Config{Getenv: func(name string) string { return env[name] }}, devices...)
}

func newWorldWith(t *testing.T, config backends.Config, devices ...int) *world {
	w := &world{t: t, backend: newBackend(t)}
	id, err := w.backend.NewUniqueID()
	require.NoError(t, err)
	var local []backends.LocalRank
	for r, device := range devices {
		config.Device = device
		local = append(local, backends.LocalRank{Rank: r, Config: config})
	}
	clique := backends.Clique{ID: id, Incarnations: slices.Repeat([]backends.Incarnation{1}, len(devices))}
	comms, err := w.backend.NewCommunicators(within(t, hang), clique, local)
	require.NoError(t, err)
	for r, comm := range comms {
		w.add(comm, devices[r])
	}
	return w
}

func (w *world) add(comm backends.Communicator, device int) {
	g := gpusim.Use(w.t, device)
	w.ranks = append(w.ranks, &rank{DeviceCommunicator: comm.(backends.DeviceCommunicator), gpu: g, stream: g.NewStream()})
	w.t.Cleanup(func() { require.NoError(w.t, comm.Close()) })
}

// each runs f for all ranks at once.
func (w *world) each(f func(*rank) error) []error {
	errs := make([]error, len(w.ranks))
	var running sync.WaitGroup
	for i, r := range w.ranks {
		running.Go(func() { errs[i] = f(r) })
	}
	running.Wait()
	return errs
}

func (w *world) connect(limit time.Duration) []error {
	ctx := within(w.t, limit)
	return w.each(func(r *rank) error { return r.Connect(ctx) })
}

// upload returns memory that outlasts the rank's kernels: those of a failed operation still run, and write.
func (r *rank) upload(t *testing.T, data []byte) cuda.Pointer {
	memory := r.gpu.Upload(data)
	t.Cleanup(func() {
		require.NoError(t, r.Close())
		r.gpu.Must(r.stream.Synchronize)
	})
	return memory
}

// A sum is an all_reduce to which each rank gives ten more than its device's number.
type sum struct {
	backends.DeviceExecution
	memory cuda.Pointer
}

func (r *rank) start(t *testing.T) sum { return r.startOf(t, 1) }

func (r *rank) startOf(t *testing.T, count int) sum {
	memory := r.upload(t, slices.Repeat([]byte{byte(10 + r.gpu.Ordinal)}, count))
	buffer, err := backends.DeviceMemory(uintptr(memory), count, backends.Uint8)
	require.NoError(t, err)
	r.seq++
	execution, err := r.Start(&backends.Op{
		Kind: backends.AllReduce, DType: backends.Uint8, Reduce: backends.Sum, Seq: r.seq, In: buffer, Out: buffer,
		Launch: &backends.Launch{Stream: backends.Stream(r.stream)},
	})
	require.NoError(t, err)
	return sum{execution.(backends.DeviceExecution), memory}
}

func (s sum) finish() error {
	if done, err := s.Advance(hang); done {
		return err
	}
	return errors.New("the operation hangs")
}

func (w *world) start() map[*rank]sum {
	sums := map[*rank]sum{}
	for _, r := range w.ranks {
		sums[r] = r.start(w.t)
	}
	return sums
}

func (w *world) finish(sums map[*rank]sum) []error {
	return w.each(func(r *rank) error { return sums[r].finish() })
}

func (w *world) requireSum(sums map[*rank]sum, want byte) {
	w.t.Helper()
	require.NoError(w.t, errors.Join(w.finish(sums)...))
	for r, s := range sums {
		require.Equal(w.t, []byte{want}, r.gpu.Read(s.memory, 1))
	}
}

// launched returns a sum that is on the rank's stream.
func (r *rank) launched(t *testing.T) sum {
	s := r.start(t)
	launched, err := s.Launch(hang)
	require.NoError(t, err)
	require.True(t, launched)
	return s
}

// counter returns a function that counts the calls of symbol on a device from now on.
func counter(symbol string, device int) func() int {
	before := gpusim.NCCL.Call("sim_nccl_calls", symbol, device)
	return func() int { return int(gpusim.NCCL.Call("sim_nccl_calls", symbol, device) - before) }
}

// stall keeps what symbol begins on a device in progress.
func stall(t *testing.T, symbol string, device int) (release func()) {
	gpusim.NCCL.Call("sim_nccl_stall", symbol, device, 1)
	release = func() { gpusim.NCCL.Call("sim_nccl_stall", symbol, device, 0) }
	t.Cleanup(release)
	return release
}

func failCalls(t *testing.T, symbol string, device int) {
	gpusim.NCCL.Call("sim_nccl_fail_calls", symbol, device, systemError)
	t.Cleanup(func() { gpusim.NCCL.Call("sim_nccl_fail_calls", symbol, device, 0) })
}

func requireFaults(t *testing.T, errs []error, class error, words string, blamed ...int) {
	t.Helper()
	for _, err := range errs {
		require.ErrorIs(t, err, class)
		require.ErrorContains(t, err, words)
		var fault *backends.Fault
		require.ErrorAs(t, err, &fault)
		require.ElementsMatch(t, blamed, fault.Ranks, "%v", err)
	}
}
