package backends

import "fmt"

// A Kind names an operation. Its values are those of lccl_kind in lccl.h.
type Kind uint8

// The operations. Each comment says what In and Out hold. A buffer with "a part
// for each rank" is cut as [Op.InCounts] or [Op.OutCounts] says.
const (
	// Barrier has no buffers.
	Barrier Kind = iota + 1
	// Broadcast copies the root's In to every rank's Out. In is Out.
	Broadcast
	// AllReduce combines every In into every Out.
	AllReduce
	// Reduce combines every In into the root's Out. Other ranks have no Out.
	Reduce
	// AllGather copies each rank's In to its part of every Out.
	AllGather
	// Gather copies each rank's In to its part of the root's Out. Other ranks have no Out.
	Gather
	// Scatter copies each part of the root's In to that rank's Out. Other ranks have no In.
	Scatter
	// ReduceScatter combines each rank's part of every In into that rank's Out.
	ReduceScatter
	// AllToAll copies part j of rank i's In to part i of rank j's Out.
	AllToAll
	// SparseAllReduce sums the rows that [Op.Sparse] and In describe.
	SparseAllReduce
	// Send delivers In to a Recv of the same tag on rank Peer. Messages from one
	// rank with one tag arrive in the order started.
	Send
	// Recv fills Out with a message of exactly its dtype and length.
	Recv
	_ // lccl.h's monitored barrier, which is a Barrier here
	// Batch runs the Sends and Recvs in [Launch.Messages] side by side. It is for device memory.
	Batch

	// The rest use a window, as [Op.Access] says.

	// Put copies In into Peer's window, then updates a signal there if Access has an Update.
	// Once it is done, In may be reused; the data may still be on their way.
	Put
	// Get copies from Peer's window into Out.
	Get
	// Signal updates one of Peer's signals.
	Signal
	// WaitSignal waits until one of this rank's signals is at least Value. Peer is
	// the rank that is expected to update it, which a timeout names, or AnySource.
	WaitSignal
	// Fence makes this rank's earlier puts and signals reach each peer before its later ones do.
	Fence
	// Quiet waits until this rank's earlier puts and signals have reached their peers.
	Quiet
)

var kindNames = [...]string{
	Barrier: "barrier", Broadcast: "broadcast", AllReduce: "all_reduce", Reduce: "reduce",
	AllGather: "all_gather", Gather: "gather", Scatter: "scatter",
	ReduceScatter: "reduce_scatter", AllToAll: "all_to_all",
	SparseAllReduce: "sparse_all_reduce", Send: "send", Recv: "recv", Batch: "batch",
	Put: "put", Get: "get", Signal: "signal", WaitSignal: "wait_signal", Fence: "fence", Quiet: "quiet",
}

func (k Kind) String() string {
	if int(k) >= len(kindNames) || kindNames[k] == "" {
		return fmt.Sprintf("operation(%d)", uint8(k))
	}
	return kindNames[k]
}

// IsCollective reports whether every rank takes part in operations of this kind.
func (k Kind) IsCollective() bool { return k < Send }

// AnySource is the Peer of a Recv that accepts a message from any rank.
const AnySource = -1

// An Op is one rank's share of an operation. It has been checked before a
// backend sees it, as far as one rank can check it alone; fields that its Kind
// does not use are zero.
//
// In and Out are disjoint, or overlap in the one way that is "in place": they
// are the same and cut into the same parts, or one is exactly this rank's part
// of the other.
type Op struct {
	Kind Kind
	// DType is that of In and Out.
	DType  DType
	Reduce ReduceOp
	// Seq numbers a communicator's collectives from 1.
	Seq uint64
	// Peer is the root of a collective, or the other end of a message. A backend
	// replaces AnySource with the sender before the operation is done.
	Peer int
	Tag  int
	// Factor is this rank's multiplier for PremulSum.
	Factor float64

	In, Out Buffer
	// InCounts and OutCounts give the elements in each rank's part, for a buffer
	// that has a part for each rank. Nil means equal parts.
	InCounts, OutCounts []int

	// Shape is a digest of anything else on which the ranks must agree, such as
	// the lengths of the tensors in a coalesced operation.
	Shape  uint64
	Sparse *Sparse
	// Access is set for the kinds that use a window.
	Access *Access
	// Launch is set if, and only if, the operation is for a [DeviceCommunicator].
	Launch *Launch

	// FromCallback marks a collective that has no fixed place among the group's others, as a
	// callback of a message or of another group issued it. It must meet one that is marked too.
	FromCallback bool
	// Optional lets a message, or a wait for a signal, end with [ErrPeerLost] alone if its peer
	// leaves before it is matched. A backend may instead fail the communicator, as for any other.
	Optional bool
	// Unattended may be set between two calls of Advance. It means that no caller
	// is running the operation, so its core is wanted for other work.
	Unattended bool
	// Laggard is set by a backend that knows it: one more than the rank that a
	// collective has stalled on, or else waited for at its start.
	Laggard int
}

// Sparse describes the operands of a SparseAllReduce: a few rows of a matrix
// whose other rows are zero.
type Sparse struct {
	// Width is the number of elements in a row.
	Width int
	// Rows says which row each Width elements of In are. It may be in any order,
	// with repeats; those are summed, and rounded, before the ranks are.
	Rows []int64

	// SumRows and Sum are set by the backend: every row that any rank gave, in
	// ascending order, and their elements.
	SumRows []int64
	Sum     Buffer
}
