package processgroup

import (
	"cmp"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/auto"
	"lccl/backends/lccl"
	"lccl/internal/binding"
	"lccl/internal/incarnation"
	"lccl/internal/queue"
	"lccl/internal/setting"
)

// DefaultTimeout is PyTorch's.
const DefaultTimeout = 30 * time.Minute

// maxSize bounds what a mistaken size can make us allocate.
const maxSize = 1 << 20

// Options are a group's settings. The zero value is valid.
type Options struct {
	// Name is shown in errors, and tells apart groups that meet in one store. The default is "world".
	Name string
	// Timeout limits the group's creation, then each operation. The default is [DefaultTimeout].
	Timeout time.Duration
	// GlobalRanks, if set, has each member's rank in the whole job, which errors then show too.
	// Ranks that give different lists are a mismatch.
	GlobalRanks []int
	// Backend is the same for all ranks in one process. The default is lccl's own engine.
	Backend backends.Collectives
	// DeviceBackend serves GPU memory. The default is the one that LCCL_CUDA_BACKEND names.
	DeviceBackend backends.DeviceBackend
	// NCCL has fields of ncclConfig_t under PyTorch's names, such as "max_ctas": "8". Each is honoured,
	// or else connecting the GPUs fails. A split or a shrink that gives none has its parent's.
	NCCL map[string]string
	// Getenv reads the LCCL_* settings and torchrun's variables. The default is [os.Getenv].
	Getenv func(name string) string

	// untraced keeps the group out of the flight recorder's dumps, and from causing one.
	untraced bool
}

var defaultBackend = sync.OnceValue(lccl.New)

// A Group is one rank's membership of a group. Its methods may be called from
// any goroutine, but all ranks must issue their collectives in the same order.
type Group struct {
	name           string
	rank, size     int
	globalRanks    []int
	backend        backends.Collectives
	getenv         func(string) string
	timeout        atomic.Int64 // a time.Duration
	traced         bool
	traceDirectory string // LCCL_TRACE_DIR
	cudaBackend    backends.DeviceBackend
	nccl           map[string]string
	binding        binding.Group

	roster    roster
	subgroups subgroups
	comm      backends.Communicator
	queue     *queue.Queue // runs the operations on comm
	windows   int          // how many have been made; only an exclusive task uses it

	mu      sync.Mutex // held while a device is added
	devices []*device
	closed  sync.Once
}

// newGroup returns a group even with an error, so that the error can name it.
func newGroup(rank, size int, o Options) (*Group, error) {
	g := &Group{
		name: cmp.Or(o.Name, "world"), rank: rank, size: size,
		globalRanks: slices.Clone(o.GlobalRanks), backend: o.Backend, getenv: o.Getenv, nccl: maps.Clone(o.NCCL),
	}
	if g.backend == nil {
		g.backend = defaultBackend()
	}
	if g.getenv == nil {
		g.getenv = os.Getenv
	}
	if g.traced = !o.untraced; g.traced {
		g.traceDirectory = setting.Path(g.getenv, "LCCL_TRACE_DIR")
	}
	switch {
	case size < 1 || size > maxSize || rank < 0 || rank >= size:
		return g, invalidf("there is no rank %d in a group of %d", rank, size)
	case len(o.GlobalRanks) != 0 && len(o.GlobalRanks) != size:
		return g, invalidf("%d global ranks for a group of %d", len(o.GlobalRanks), size)
	case o.Timeout < 0:
		return g, invalidf("the timeout is negative: %v", o.Timeout)
	}
	g.timeout.Store(int64(cmp.Or(o.Timeout, DefaultTimeout)))
	s, err := setting.ReadGPU(g.getenv)
	if g.cudaBackend, g.binding.BlockingWait = o.DeviceBackend, s.BlockingWait; g.cudaBackend == nil && err == nil {
		g.cudaBackend = auto.Named(s.Backend)
	}
	return g, err
}

// openQueue is for a group that has its communicator and its roster.
func (g *Group) openQueue() {
	g.queue = queue.New(g.comm, queue.Config{
		Name: g.name, Identity: g.roster.name, GlobalRanks: g.globalRanks, Processes: g.roster.processes, Timeout: &g.timeout,
		Traced: g.traced, TraceDirectory: g.traceDirectory, Describe: g.describe, Result: resultOf,
		Died: func(ranks []int) {
			for _, r := range ranks {
				incarnation.Declare(g.roster.processes[r])
			}
		},
	})
	g.binding.Queue = g.queue
}

// bequeath completes the options of a group that is made of g's oldRanks.
func (g *Group) bequeath(o Options, oldRanks []int) Options {
	o.Timeout, o.Backend, o.DeviceBackend = cmp.Or(o.Timeout, g.Timeout()), g.backend, g.cudaBackend
	if len(o.GlobalRanks) == 0 {
		all := g.GlobalRanks()
		o.GlobalRanks = make([]int, len(oldRanks))
		for i, r := range oldRanks {
			o.GlobalRanks[i] = all[r]
		}
	}
	if o.Getenv == nil {
		o.Getenv = g.getenv
	}
	return o
}

// Name returns the group's name.
func (g *Group) Name() string { return g.name }

// Rank returns this member's number, from 0.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// GlobalRanks returns each member's rank in the whole job: as [Options] gave it,
// or else its rank in the group from which this one was first split or shrunk.
func (g *Group) GlobalRanks() []int {
	ranks := make([]int, g.size)
	for r := copy(ranks, g.globalRanks); r < g.size; r++ {
		ranks[r] = r
	}
	return ranks
}

// Timeout returns the time that an operation has once it starts.
func (g *Group) Timeout() time.Duration { return time.Duration(g.timeout.Load()) }

// SetTimeout sets the timeout of the operations issued from now on.
func (g *Group) SetTimeout(timeout time.Duration) error {
	if timeout <= 0 {
		return g.opError("set_timeout", invalidf("the timeout must be positive, not %v", timeout))
	}
	g.timeout.Store(int64(timeout))
	return nil
}

// Sequence returns how many collectives this rank has issued.
func (g *Group) Sequence() uint64 { return g.queue.Issued() }

// DumpTrace writes the last operations of each of this process's groups into
// directory, for `lccl trace`. The same happens, into LCCL_TRACE_DIR if that is
// set, when a group fails.
func DumpTrace(directory string) error {
	if directory == "" {
		return invalidf("there is no directory for the trace")
	}
	return queue.Dump(directory)
}

func resultOf(op *backends.Op) any {
	result := Result{Seq: op.Seq}
	if op.Kind == backends.Recv {
		result.Source = op.Peer
	}
	if op.Sparse != nil {
		result.Rows, result.Values = op.Sparse.SumRows, op.Sparse.Sum
	}
	return result
}
