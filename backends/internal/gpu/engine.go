package gpu

import (
	"context"
	"math"
	"time"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A Provider makes engines. Its methods may be called from any goroutine.
type Provider interface {
	// Name is the backend's, as in LCCL_CUDA_BACKEND.
	Name() string

	// Check refuses with [backends.ErrUnsupported] an operation that no engine of
	// this provider can run on device. It does not look at the buffers or the stream.
	Check(device *cuda.Device, op *backends.Op) error

	// Connect returns this rank's engine. All of s's ranks call it. It ends soon after
	// ctx does, which is at the deadline, or once any rank has failed or died.
	Connect(ctx context.Context, s *Setup) (Engine, error)
}

// A Chooser is a Provider that cannot serve every placement, and can tell beforehand.
type Chooser interface {
	// Objection says why this rank cannot use the provider, or returns nil. It waits for no rank.
	Objection(s *Setup) error
}

// An AllOrNone is a Provider that cannot connect a pair of ranks by themselves.
// Its messages go through the engine of all ranks.
type AllOrNone interface{ NeedsAllRanks() }

// A Spoiler is a Provider whose aborted operations may let the other ranks' end, with wrong outputs.
// So a stream goes past one of its operations only once the other ranks have confirmed that they had not aborted:
// see [checker], and for graphs [execution.sumStamps].
type Spoiler interface{ AbortSpoilsPeers() }

// A Keeper is a Provider with state of the whole process, which it ends when no communicator is left.
type Keeper interface {
	// Keep is called for each new communicator. Release is called once, last in its Close, and may wait some seconds for the other ranks.
	Keep() (release func())
}

// A Configurable is a Provider that honours or refuses each of [backends.Config.NCCL]. Any other is given none.
type Configurable interface{ TakesNCCLConfig() }

// A Setup describes the ranks of a new engine: those of a group, or a pair of them.
type Setup struct {
	Rank    int
	Peers   []Peer // this rank too
	Device  *cuda.Device
	Kernels *ptx.Kernels // the device's
	// Config's Getenv is not nil.
	Config backends.Config
	// Host joins the same ranks. Only the call that was given the Setup may use it; an engine
	// that needs one for longer makes its own, with Subgroup.
	Host Host
	// OnlyMessages is set for a pair, whose engine gets nothing but batches.
	OnlyMessages bool
	// Predecessor is set if these ranks are what a shrink has left of a group that this rank had connected.
	Predecessor *Predecessor
}

// A Peer is where a rank's device is.
type Peer struct {
	// Host is the same for ranks that share host memory.
	Host int
	// Process is the same for ranks that are in one.
	Process backends.Incarnation
	// UUID is that of [cuda.Device].
	UUID string
}

// A Predecessor is an aborted engine, of any provider, and the ranks of it that are left.
// Other ranks may have none. The engine is closed after Connect.
type Predecessor struct {
	Engine  Engine
	Members []int
}

// An Engine runs one rank's operations. Enqueue, Poll and Close are called with the
// device's context current, on a locked thread.
type Engine interface {
	// String starts with the provider's name, then says how the engine is set up.
	String() string

	// Enqueue puts op on its stream, and keeps nothing that op points to. It does not wait
	// for another rank, or for the device. Calls take turns. Each operation, unless it
	// uses a window, runs after the last such one has ended, whatever their streams.
	Enqueue(op *Op) error

	// Poll reports whether all that was enqueued is really on its stream: until then nothing
	// more is enqueued. An error is final. It is called often, and from several goroutines,
	// also while Enqueue runs; but it is not called at all while the engine is idle.
	//
	// An engine that finds a failure reports it here, and holds its streams until Abort.
	// The program must be told before it can read what the failure has left in its outputs.
	Poll() (settled bool, err error)

	// Abort makes all that is enqueued end soon, and returns at once. It is called at
	// most once, from any goroutine, while any method but Close may be running.
	Abort(cause error)

	// Close frees everything. Unless Abort came first, all operations have ended on this rank.
	// It may wait for the other ranks until ctx ends, and never waits longer for the device.
	Close(ctx context.Context)
}

// A Mismatch is an error of Poll that has harmed no collective before number Seq. Those end well,
// so the host comes to compare that one, and can say better than the device how the ranks differ.
type Mismatch struct {
	Seq uint64
	Err error
}

func (m *Mismatch) Error() string { return m.Err.Error() }
func (m *Mismatch) Unwrap() error { return m.Err }

// A Splitter is an Engine that can be split for less than it costs to connect anew.
type Splitter interface {
	// Split is called by all ranks, with the engine idle. A rank that joins no group has no Setup, and gets no Engine.
	Split(ctx context.Context, s *Setup) (Engine, error)
}

// A Synchronizer is an Engine that holds some collectives back until every rank's stream has reached them.
type Synchronizer interface {
	// Late returns the ranks, if it knows of any, for which an operation is being held back.
	Late() []int
}

// A Windower is an Engine that has windows. Operations may be running while one is made.
type Windower interface {
	// NewWindow is called by all ranks, with specs that are known to agree, and a host
	// communicator for this call alone. [backends.ErrUnsupported] must be the answer
	// of all ranks or none. The window's methods are called without a current context.
	NewWindow(ctx context.Context, host Host, spec backends.WindowSpec) (backends.Window, error)
}

// A HeapWindower is a Windower that cannot register memory, and is never asked to: see [WithWindowsOf].
type HeapWindower interface {
	Windower
	// Owns reports whether it made a window.
	Owns(w backends.Window) bool
}

// A Span is a run of device memory. One that is empty may have any address.
type Span struct {
	Pointer cuda.Pointer
	Size    int
}

// Piece returns piece i of s, in pieces of a size. It is empty beyond the last.
func (s Span) Piece(size, i int) Span {
	start := min(i*size, s.Size)
	return Span{s.Pointer.Add(start), min(size, s.Size-start)}
}

// Pieces returns how many pieces of a size the longest of spans has.
func Pieces(size int, spans ...Span) (most int) {
	for _, s := range spans {
		most = max(most, (s.Size+size-1)/size)
	}
	return most
}

// An Op is a [backends.Op] in the form that suits a device. Ranks are the engine's own.
type Op struct {
	// Kind is never Send or Recv, which are each a Batch of one, nor SparseAllReduce.
	Kind   backends.Kind
	DType  backends.DType
	Reduce backends.ReduceOp
	Factor float64
	// Seq and Shape complete a collective's fingerprint.
	Seq, Shape uint64
	// Peer is the root, or the other end of an access to a window.
	Peer   int
	Stream cuda.Stream
	// Timeout is the operation's. A wait on the device outlasts it by some seconds,
	// since the host can better say who is late.
	Timeout time.Duration
	// Deterministic is that of [backends.Launch].
	Deterministic bool
	// Captured is set if Stream is being captured in a CUDA graph.
	Captured bool
	// Borrow returns scratch memory for what Enqueue puts on Stream. Only Enqueue's own goroutine calls it, and nothing frees it.
	Borrow func(size int) (cuda.Pointer, error)

	// In and Out are aligned to their elements, and are disjoint or in place, as in
	// [backends.Op]. For a Gather, Scatter or AllToAll, an engine reads only the parts.
	In, Out Span
	// InParts and OutParts have each rank's part, for a side that has parts.
	// A Gather or a Scatter has both: it is an AllToAll in which most parts are empty.
	InParts, OutParts []Span

	Messages []Message
	Access   *backends.Access

	// Stop is set by Enqueue to the stop flag of its kernels, if they have one. A kernel that finds it
	// set ends at once, so the operation's latch has to hold the stream instead.
	Stop cuda.Pointer
}

// WithGrace returns a timeout that is longer by grace, or as long as can be.
func WithGrace(timeout, grace time.Duration) time.Duration {
	return min(timeout, math.MaxInt64-grace) + grace
}

// A Message is a send or a receive. Those between two ranks match in order. Its Peer
// may be this rank, and then the same batch has its other half, of the same size.
type Message struct {
	Span
	Peer   int
	IsSend bool
}

// A BackgroundLauncher is an [Engine] whose library launches kernels on a thread of its own,
// which may still do so just after an Abort.
type BackgroundLauncher interface {
	// Launching reports whether that thread may yet put something on a stream. It needs no context.
	Launching() bool
}
