package nvshmem_test

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/lccl"
	"lccl/backends/nvshmem"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

// hang is how long anything may take before it counts as never ending.
const hang = time.Minute

const overLoopback = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=lo"

// onTwoNodes puts rank 0 and rank 1 on one node of the double's, and the rest on another.
func onTwoNodes(rank int) []string {
	return []string{fmt.Sprint("GPUSIM_NVSHMEM_NODE=", min(rank/2, 1))}
}

// A job is a process for each rank, since a process has one world.
type job struct {
	size int
	env  func(rank int) []string
	// killed is the number of ranks that kill themselves.
	killed int
}

// A rank is one process of a job.
type rank struct {
	*testing.T
	*gpusim.GPU
	ctx       context.Context
	me, size  int
	directory string
	backend   backends.DeviceBackend
	host      gpu.Host
	stream    cuda.Stream
}

// run runs body in each rank's process. Those run the calling test again, up to this call.
func (j job) run(t *testing.T, body func(r *rank)) {
	if subprocess.Role() != "" {
		r := j.enter(t)
		if body(r); j.killed == 0 {
			r.meet("the end")
		}
		return
	}
	gpusim.Env(t, doubles...) // compiles them before any deadline runs
	backend := nvshmem.New()
	defer backend.Destroy()
	id, err := backend.NewUniqueID()
	require.NoError(t, err)
	common := []string{smallReserve, overLoopback, "JOB_ID=" + hex.EncodeToString(id), "JOB_DIRECTORY=" + t.TempDir()}
	var children []*subprocess.Process
	for me := range j.size {
		env := common
		if j.env != nil {
			env = append(env, j.env(me)...)
		}
		child, err := subprocess.Rerun(t, strconv.Itoa(me), env)
		require.NoError(t, err)
		children = append(children, child)
	}
	killed := 0
	for me, child := range children {
		if output, err := child.Wait(2 * hang); err != nil && err.Error() == "signal: killed" {
			killed++
		} else {
			assert.NoError(t, err, "rank %d:\n%s", me, output)
		}
	}
	require.Equal(t, j.killed, killed)
}

func (j job) enter(t *testing.T) *rank {
	gpusim.Load(t, doubles...)
	me, err := strconv.Atoi(subprocess.Role())
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), hang)
	t.Cleanup(cancel)
	r := &rank{T: t, GPU: gpusim.Use(t, me), ctx: ctx, me: me, size: j.size, directory: os.Getenv("JOB_DIRECTORY"), backend: nvshmem.New()}
	t.Cleanup(r.backend.Destroy)
	r.stream = r.NewStream()

	var clique backends.Clique
	clique.ID, err = hex.DecodeString(os.Getenv("JOB_ID"))
	require.NoError(t, err)
	for process := range j.size {
		clique.Incarnations = append(clique.Incarnations, backends.Incarnation(process+1))
	}
	hosts := lccl.New()
	t.Cleanup(hosts.Destroy)
	made, err := hosts.NewCommunicators(ctx, clique, []backends.LocalRank{{Rank: me}})
	require.NoError(t, err)
	r.host = made[0].(gpu.Host)
	t.Cleanup(func() { assert.NoError(t, r.host.Close()) })
	return r
}

// meet waits until all ranks have come to a point, without the help of the code under test.
func (r *rank) meet(point string) {
	require.NoError(r.T, os.WriteFile(filepath.Join(r.directory, fmt.Sprint(point, ".", r.me)), nil, 0o600))
	require.Eventually(r.T, func() bool {
		arrived, _ := filepath.Glob(filepath.Join(r.directory, point+".*"))
		return len(arrived) == r.size
	}, hang, 5*time.Millisecond, point)
}

// A group is a rank's communicator, which may have yet to connect.
type group struct {
	backends.DeviceCommunicator
	r     *rank
	seq   uint64
	close func()
}

// group is called by members, which are all ranks if there are none.
func (r *rank) group(name string, members ...int) *group {
	host, err := gpu.Subgroup(r.ctx, r.host, name, members)
	require.NoError(r.T, err)
	comm, err := r.backend.Attach(host, "", backends.Config{Device: r.Ordinal})
	require.NoError(r.T, err)
	g := &group{DeviceCommunicator: comm, r: r}
	g.close = sync.OnceFunc(func() { assert.NoError(r.T, errors.Join(comm.Close(), host.Close())) })
	r.Cleanup(g.close)
	return g
}

func (r *rank) connected(name string, members ...int) *group {
	g := r.group(name, members...)
	require.NoError(r.T, g.Connect(r.ctx))
	return g
}

// start starts an operation on int64s, by default on the rank's stream.
func (g *group) start(op backends.Op) (backends.DeviceExecution, error) {
	if op.Launch == nil {
		op.Launch = &backends.Launch{Stream: backends.Stream(g.r.stream), Timeout: hang}
	}
	op.DType = max(op.In.DType(), op.Out.DType())
	if op.Kind.IsCollective() {
		g.seq++
		op.Seq = g.seq
	}
	started, err := g.Start(&op)
	if err != nil {
		return nil, err
	}
	return started.(backends.DeviceExecution), nil
}

func finish(e backends.Execution) error {
	done, err := e.Advance(hang)
	if !done {
		_, awaited := e.Awaited()
		return fmt.Errorf("it hangs, waiting for %s", awaited)
	}
	return err
}

func (g *group) try(op backends.Op) error {
	e, err := g.start(op)
	if err != nil {
		return err
	}
	return finish(e)
}

// do launches all of ops, and then waits for them.
func (g *group) do(ops ...backends.Op) {
	g.r.Helper()
	var launched []backends.Execution
	for _, op := range ops {
		e, err := g.start(op)
		require.NoError(g.r.T, err, op.Kind)
		_, err = e.Launch(hang)
		require.NoError(g.r.T, err, op.Kind)
		launched = append(launched, e)
	}
	for i, e := range launched {
		require.NoError(g.r.T, finish(e), ops[i].Kind)
	}
}

// ramp returns first, first+step, and so on.
func ramp(count, first, step int) []int64 {
	values := make([]int64, count)
	for i := range values {
		values[i] = int64(first + i*step)
	}
	return values
}

func (r *rank) tensor(values []int64) backends.Buffer {
	data, err := binary.Append(nil, binary.NativeEndian, values)
	require.NoError(r.T, err)
	b, err := backends.DeviceMemory(uintptr(r.Upload(data)), len(values), backends.Int64)
	require.NoError(r.T, err)
	return b
}

func (r *rank) values(b backends.Buffer) []int64 {
	values := make([]int64, b.Size()/8)
	for address, size := range b.Runs() {
		_, err := binary.Decode(r.Read(cuda.Pointer(address), size), binary.NativeEndian, values)
		require.NoError(r.T, err)
	}
	return values
}

// sum returns an all_reduce, and what it is to give.
func (g *group) sum(count int) (op backends.Op, want []int64) {
	x, n := g.r.tensor(ramp(count, g.Rank(), 1)), g.Size()
	return backends.Op{Kind: backends.AllReduce, Reduce: backends.Sum, In: x, Out: x}, ramp(count, n*(n-1)/2, n)
}

func (g *group) checkSum(count int) {
	g.r.Helper()
	op, want := g.sum(count)
	g.do(op)
	require.Equal(g.r.T, want, g.r.values(op.Out))
}
