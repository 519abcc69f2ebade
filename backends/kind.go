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

// A Role says which ranks have one of an operation's two buffers, and how it is cut.
type Role struct {
	// Present is set if any rank has the buffer, and RootOnly if only the root does.
	Present, RootOnly bool
	// Parts is set if it has a part for each rank.
	Parts bool
}

// Traits say what a Kind of operation is.
type Traits struct {
	Name    string
	In, Out Role
	// Collective is set if every rank takes part, and Window if it uses one.
	Collective, Window bool
	// HasPeer is set if [Op.Peer] is a root or the other end.
	HasPeer bool
	// Reducing is set if it takes a [ReduceOp].
	Reducing bool
	// Pairwise is set if no rank knows the lengths of all the parts, so that they are compared pair by pair.
	Pairwise bool
}

var (
	whole       = Role{Present: true}
	parted      = Role{Present: true, Parts: true}
	rootsWhole  = Role{Present: true, RootOnly: true}
	rootsParted = Role{Present: true, RootOnly: true, Parts: true}
)

// kinds is the one table of operations. It has room for every Kind, so that looking one up needs no check.
var kinds = [256]Traits{
	Barrier:         {Name: "barrier", Collective: true},
	Broadcast:       {Name: "broadcast", Collective: true, In: whole, Out: whole, HasPeer: true},
	AllReduce:       {Name: "all_reduce", Collective: true, In: whole, Out: whole, Reducing: true},
	Reduce:          {Name: "reduce", Collective: true, In: whole, Out: rootsWhole, HasPeer: true, Reducing: true},
	AllGather:       {Name: "all_gather", Collective: true, In: whole, Out: parted},
	Gather:          {Name: "gather", Collective: true, In: whole, Out: rootsParted, HasPeer: true, Pairwise: true},
	Scatter:         {Name: "scatter", Collective: true, In: rootsParted, Out: whole, HasPeer: true, Pairwise: true},
	ReduceScatter:   {Name: "reduce_scatter", Collective: true, In: parted, Out: whole, Reducing: true},
	AllToAll:        {Name: "all_to_all", Collective: true, In: parted, Out: parted, Pairwise: true},
	SparseAllReduce: {Name: "sparse_all_reduce", Collective: true, In: whole, Reducing: true},
	Send:            {Name: "send", In: whole, HasPeer: true},
	Recv:            {Name: "recv", Out: whole, HasPeer: true},
	Batch:           {Name: "batch"},
	Put:             {Name: "put", Window: true, In: whole, HasPeer: true},
	Get:             {Name: "get", Window: true, Out: whole, HasPeer: true},
	Signal:          {Name: "signal", Window: true, HasPeer: true},
	WaitSignal:      {Name: "wait_signal", Window: true, HasPeer: true},
	Fence:           {Name: "fence", Window: true},
	Quiet:           {Name: "quiet", Window: true},
}

// Traits returns k's, which are zero if there is no such kind.
func (k Kind) Traits() Traits { return kinds[k] }

// IsCollective reports whether every rank takes part in operations of this kind.
func (k Kind) IsCollective() bool { return kinds[k].Collective }

func (k Kind) String() string {
	if kinds[k].Name == "" {
		return fmt.Sprintf("operation(%d)", uint8(k))
	}
	return kinds[k].Name
}
