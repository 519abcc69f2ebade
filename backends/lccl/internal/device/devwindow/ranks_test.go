package devwindow_test

import (
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
	"lccl/store"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

// A placement says where a test's ranks are.
type placement struct {
	// processes has the process of each rank.
	processes []int
	// sharedGPU puts all ranks on one. Otherwise they are spread over as many as there are, if those have NVLink.
	sharedGPU bool
	// apart puts each process on a host of its own.
	apart   bool
	env     []string
	doubles []gpusim.Double
	// killed is one more than the process that is expected to die.
	killed int
}

// A rank is one goroutine of a test, with a stream.
type rank struct {
	backends.DeviceCommunicator
	gpu    *gpusim.GPU
	t      *testing.T
	stream cuda.Stream
	seq    uint64
}

// run runs body on each rank, in child processes that run the test again.
func (p placement) run(t *testing.T, body func(*rank)) {
	p.doubles = append(p.doubles, gpusim.Kernels)
	if role := subprocess.Role(); role != "" {
		p.serve(t, role, body)
		return
	}
	gpusim.Env(t, p.doubles...) // compiles them before any deadline runs
	id, err := lccl.New().NewUniqueID()
	require.NoError(t, err)
	env := append([]string{"TEST_ID=" + hex.EncodeToString(id), "TEST_STORE=file://" + t.TempDir() + "/store"}, p.env...)
	var waiting sync.WaitGroup
	defer waiting.Wait()
	for process := range p.processes[len(p.processes)-1] + 1 {
		child, err := subprocess.Rerun(t, strconv.Itoa(process), env)
		require.NoError(t, err)
		waiting.Go(func() {
			if output, err := child.Wait(2 * patience); process+1 == p.killed {
				assert.EqualError(t, err, "signal: killed", output)
			} else {
				assert.NoError(t, err, "process %d:\n%s", process, output)
			}
		})
	}
}

func (p placement) serve(t *testing.T, role string, body func(*rank)) {
	gpusim.Load(t, p.doubles...)
	gpusim.CheckLeaks(t)
	id, err := hex.DecodeString(os.Getenv("TEST_ID"))
	require.NoError(t, err)
	meeting, err := store.Open(t.Context(), os.Getenv("TEST_STORE"), 0)
	require.NoError(t, err)
	defer meeting.Close()
	settings := map[string]string{"LCCL_SOCKET_IFNAME": "lo"}
	if p.apart {
		settings["LCCL_HOST_ID"] = role
	}
	clique := backends.Clique{ID: id}
	for _, process := range p.processes {
		clique.Incarnations = append(clique.Incarnations, backends.Incarnation(process+1))
	}

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var running sync.WaitGroup
	defer running.Wait()
	for number, process := range p.processes {
		if strconv.Itoa(process) != role {
			continue
		}
		place := number
		if p.sharedGPU || !gpusim.FullyLinked() {
			place = 0
		}
		r := &rank{gpu: gpusim.Use(t, place), t: t}
		r.stream = r.gpu.NewStream()
		config := backends.Config{Store: meeting, Device: r.gpu.Ordinal, Getenv: func(name string) string { return settings[name] }}
		running.Go(func() {
			comms, err := lccl.NewCUDA().NewCommunicators(ctx, clique, []backends.LocalRank{{Rank: number, Config: config}})
			r.must(err)
			r.DeviceCommunicator = comms[0].(backends.DeviceCommunicator)
			defer r.Close()
			body(r)
		})
	}
}

// must ends the process, since the other ranks in it would wait for this one.
func (r *rank) must(err error) {
	if err != nil {
		panic(fmt.Sprintf("%+v", err))
	}
}

func (r *rank) tryWindow(spec backends.WindowSpec) (backends.Window, error) {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	return r.DeviceCommunicator.(backends.Windower).NewWindow(ctx, spec)
}

// window returns one of size bytes and two signals, which is released after the communicator is closed.
func (r *rank) window(size int, memory backends.Buffer) backends.Window {
	w, err := r.tryWindow(backends.WindowSpec{DType: backends.Uint8, Count: size, Signals: 2, Memory: memory})
	r.must(err)
	r.t.Cleanup(w.Release)
	return w
}

func (r *rank) buffer(p cuda.Pointer, size int) backends.Buffer {
	b, err := backends.DeviceMemory(uintptr(p), size, backends.Uint8)
	r.must(err)
	return b
}

func (r *rank) upload(data []byte) backends.Buffer { return r.buffer(r.gpu.Upload(data), len(data)) }

func addressOf(b backends.Buffer) cuda.Pointer {
	for address := range b.Runs() {
		return cuda.Pointer(address)
	}
	return 0
}

func (r *rank) read(b backends.Buffer) []byte { return r.gpu.Read(addressOf(b), b.Size()) }

func (r *rank) view(w backends.Window, peer int) backends.Buffer {
	b, mapped := w.Memory(peer)
	assert.True(r.t, mapped)
	return b
}

// launch puts op on the rank's stream, and returns a function that waits for it.
func (r *rank) launch(op backends.Op) (wait func() error) {
	if op.Launch == nil {
		op.Launch = &backends.Launch{Timeout: patience}
	}
	op.Launch.Stream, op.DType = backends.Stream(r.stream), max(op.In.DType(), op.Out.DType())
	execution, err := r.Start(&op)
	for launched := false; err == nil && !launched; {
		launched, err = execution.(backends.DeviceExecution).Launch(patience)
	}
	return func() error {
		for done := err != nil; !done; {
			done, err = execution.Advance(patience)
		}
		return err
	}
}

func (r *rank) do(op backends.Op) error { return r.launch(op)() }

func (r *rank) barrier() {
	r.seq++
	r.must(r.do(backends.Op{Kind: backends.Barrier, Seq: r.seq}))
}

func put(w backends.Window, peer, offset int, in backends.Buffer) backends.Op {
	return backends.Op{Kind: backends.Put, Peer: peer, In: in, Access: &backends.Access{Window: w, Offset: offset}}
}

func get(w backends.Window, peer, offset int, out backends.Buffer) backends.Op {
	return backends.Op{Kind: backends.Get, Peer: peer, Out: out, Access: &backends.Access{Window: w, Offset: offset}}
}

func signal(w backends.Window, peer, index int, update backends.Update, value uint64) backends.Op {
	return backends.Op{Kind: backends.Signal, Peer: peer, Access: &backends.Access{Window: w, Signal: index, Update: update, Value: value}}
}

func await(w backends.Window, peer, index int, value uint64) backends.Op {
	return backends.Op{Kind: backends.WaitSignal, Peer: peer, Access: &backends.Access{Window: w, Signal: index, Value: value}}
}
