package processgroup

import (
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/recorder"
	"lccl/internal/scratch"
)

// A Buffer is a sequence of elements in host memory. [Slice] makes one from a Go
// slice; package backends makes strided ones, and those of other dtypes.
type Buffer = backends.Buffer

// Slice returns the buffer that shares s's memory.
func Slice[T backends.Element](s []T) Buffer { return backends.Slice(s) }

// A ReduceOp says how the ranks' elements are combined.
type ReduceOp = backends.ReduceOp

// The reductions; see [backends.ReduceOp]. PremulSum needs [Request.WithFactor].
const (
	Sum       = backends.Sum
	Avg       = backends.Avg
	Product   = backends.Product
	Min       = backends.Min
	Max       = backends.Max
	BAnd      = backends.BAnd
	BOr       = backends.BOr
	BXor      = backends.BXor
	PremulSum = backends.PremulSum
)

// A Compression makes an all-reduce send less between hosts; see [Request.WithCompression].
type Compression = backends.Compression

// CompressInt8 sends each float as a byte. docs/compression.md has the bound on the error.
const CompressInt8 = backends.CompressInt8

// AnySource lets [Recv] take a message from any rank.
const AnySource = backends.AnySource

// A Request describes this rank's share of an operation, for [Group.Do] or
// [Group.Start], which check it. It may be used many times. Inputs may overlap
// outputs in any way. Outputs may share memory if their results there are equal, as for
// one tensor that is listed twice; if not, the operation ends with [backends.ErrInvalid].
type Request struct {
	op        backends.Op
	timeout   time.Duration
	hasFactor bool
	monitored bool
	label     recorder.Label
	// evenIfFreed lets a window's own request through while it is being freed.
	evenIfFreed bool
	onStream    bool
	ordinal     int // of the GPU, if onStream
	// fused holds the tensors of a coalesced form that are laid out by rank,
	// which waits until the group's size is known.
	fused  *fused
	window *Window // of an operation that uses one
	route  *route  // of a permute
	err    error
}

type fused struct{ ins, outs []Buffer }

// These go into an operation's Shape, so that it matches only one that is marked alike.
const (
	splitShape         = 2 // the all-gather that begins a split
	permuteShape       = 3 // the all-to-all of a permute
	freeShape          = 4 // the barrier that frees a window
	aliasedShape       = 5 // an all-reduce on a GPU whose tensors share memory
	deterministicShape = 6 // a reduction whose bits are to repeat, which may take another route
)

// WithTimeout returns r with a timeout of its own, in place of the group's.
func (r Request) WithTimeout(timeout time.Duration) Request {
	r.timeout = timeout
	return r
}

// WithFactor returns r with this rank's multiplier for [PremulSum].
func (r Request) WithFactor(factor float64) Request {
	r.op.Factor, r.hasFactor = factor, true
	return r
}

// WithCompression returns an all-reduce that gives up precision to send less between hosts. It is
// for [Sum] and [Avg] of floats of 16 bits or more, in host memory. All ranks must make the same
// choice, and all get the same bits. A group that is on one host compresses nothing.
func (r Request) WithCompression(compression Compression) Request {
	r.op.Compression = compression
	return r
}

// WithResidual returns a compressed all-reduce with error feedback. residual has an element for each
// of the input's, and starts as zeros. The operation makes up for what it holds, and leaves in it what
// this compression has lost, for the next operation on the same quantities. It is in use as the output is.
func (r Request) WithResidual(residual []float32) Request {
	r.op.Residual = residual
	return r
}

// Parts is a buffer that has one part for each rank. The zero Parts is absent.
type Parts struct {
	buffer Buffer
	counts []int
	err    error
}

// Even cuts b into equal parts.
func Even(b Buffer) Parts { return Parts{buffer: b} }

// Uneven cuts b into parts of counts elements.
func Uneven(b Buffer, counts ...int) Parts {
	return Parts{buffer: b, counts: append([]int{}, counts...)}
}

// List makes each of buffers a part. They may differ in length.
func List(buffers ...Buffer) Parts {
	p := Parts{counts: lengths(buffers)}
	p.buffer, p.err = backends.Join(buffers...)
	return p
}

func lengths(buffers []Buffer) []int {
	counts := make([]int, len(buffers))
	for i, b := range buffers {
		counts[i] = b.Len()
	}
	return counts
}

// Barrier returns when every rank has reached it.
func Barrier() Request { return Request{op: backends.Op{Kind: backends.Barrier}} }

// MonitoredBarrier is a Barrier whose timeout is reported in the words of
// PyTorch's monitored_barrier. Every operation names the ranks that it waited for.
func MonitoredBarrier() Request {
	return Request{op: backends.Op{Kind: backends.Barrier}, monitored: true}
}

// Broadcast copies root's b to every other rank's.
func Broadcast(b Buffer, root int) Request {
	return Request{op: backends.Op{Kind: backends.Broadcast, In: b, Out: b, Peer: root}}
}

// AllReduce replaces every rank's b with the combination of all.
func AllReduce(b Buffer, op ReduceOp) Request { return AllReduceInto(b, b, op) }

// AllReduceInto gives every rank's out the combination of all ins.
func AllReduceInto(out, in Buffer, op ReduceOp) Request {
	return Request{op: backends.Op{Kind: backends.AllReduce, In: in, Out: out, Reduce: op}}
}

// Reduce gives root's out the combination of all ins. Other ranks' outs are ignored.
func Reduce(out, in Buffer, op ReduceOp, root int) Request {
	return Request{op: backends.Op{Kind: backends.Reduce, In: in, Out: out, Reduce: op, Peer: root}}
}

// AllGather copies each rank's in to its part of every out.
func AllGather(out Parts, in Buffer) Request { return between(backends.AllGather, out, Even(in)) }

// Gather copies each rank's in to its part of root's out. Other ranks' outs are ignored.
func Gather(out Parts, in Buffer, root int) Request {
	r := between(backends.Gather, out, Even(in))
	r.op.Peer = root
	return r
}

// Scatter copies each part of root's in to that rank's out. Other ranks' ins are ignored.
func Scatter(out Buffer, in Parts, root int) Request {
	r := between(backends.Scatter, Even(out), in)
	r.op.Peer = root
	return r
}

// ReduceScatter gives each rank's out the combination of its part of all ins.
func ReduceScatter(out Buffer, in Parts, op ReduceOp) Request {
	r := between(backends.ReduceScatter, Even(out), in)
	r.op.Reduce = op
	return r
}

// AllToAll copies part j of rank i's in to part i of rank j's out.
func AllToAll(out, in Parts) Request { return between(backends.AllToAll, out, in) }

func between(kind backends.Kind, out, in Parts) Request {
	r := Request{op: backends.Op{Kind: kind, In: in.buffer, InCounts: in.counts, Out: out.buffer, OutCounts: out.counts}}
	if r.err = in.err; r.err == nil {
		r.err = out.err
	}
	return r
}

// Send delivers b to a [Recv] with the same tag on peer. It may finish before
// that starts. Messages from one rank with one tag arrive in order.
func Send(b Buffer, peer, tag int) Request {
	return Request{op: backends.Op{Kind: backends.Send, In: b, Peer: peer, Tag: tag}}
}

// Recv fills b with a message of exactly its dtype and length. With [AnySource],
// the [Result] says who sent it.
func Recv(b Buffer, peer, tag int) Request {
	return Request{op: backends.Op{Kind: backends.Recv, Out: b, Peer: peer, Tag: tag}}
}

// SparseAllReduce sums matrices of height by width of which each rank gives only
// some rows, in any order and with repeats. The sum is in the [Result], so it
// needs [Group.Start].
func SparseAllReduce(rows []int64, values Buffer, height, width int) Request {
	r := Request{op: backends.Op{
		Kind: backends.SparseAllReduce, In: values, Reduce: Sum, Shape: digest.Of(0, height),
		Sparse: &backends.Sparse{Width: width},
	}}
	if r.err = checkSparse(rows, values, height, width); r.err == nil {
		r.op.Sparse.Rows, r.err = scratch.Make[int64](len(rows))
		copy(r.op.Sparse.Rows, rows)
	}
	return r
}

// WithShape returns a collective whose ranks must also agree on sizes, such
// as those of the tensor that a [SparseAllReduce] sees as a matrix.
func (r Request) WithShape(sizes ...int) Request {
	r.op.Shape = digest.Of(r.op.Shape, sizes...)
	return r
}

// AllReduceCoalesced is an [AllReduceInto] of each of ins, which have one dtype,
// fused into one exchange.
func AllReduceCoalesced(outs, ins []Buffer, op ReduceOp) Request {
	r := coalesced(backends.AllReduce, outs, ins, ins)
	r.op.Reduce = op
	return r
}

// AllGatherCoalesced is an even [AllGather] of each of ins, fused into one exchange.
func AllGatherCoalesced(outs, ins []Buffer) Request {
	return coalesced(backends.AllGather, outs, ins, ins)
}

// AllGatherCoalescedList is AllGatherCoalesced with rank r's ins[i] going to outs[r*len(ins)+i].
func AllGatherCoalescedList(outs, ins []Buffer) Request {
	r := Request{op: backends.Op{Kind: backends.AllGather, Shape: shapeOf(ins)}}
	if r.err = checkRepeats(outs, ins); r.err == nil {
		r.op.Out, r.op.In, r.err = joinBoth(outs, ins)
	}
	return r
}

// ReduceScatterCoalesced is an even [ReduceScatter] of each of ins, fused into one exchange.
func ReduceScatterCoalesced(outs, ins []Buffer, op ReduceOp) Request {
	r := coalesced(backends.ReduceScatter, outs, ins, outs)
	r.op.Reduce = op
	return r
}

// coalesced returns a fused operation, in which small are the tensors of one rank's size.
func coalesced(kind backends.Kind, outs, ins, small []Buffer) Request {
	return Request{
		op:    backends.Op{Kind: kind, Shape: shapeOf(small)},
		fused: &fused{ins: slices.Clone(ins), outs: slices.Clone(outs)},
	}
}

// shapeOf is zero for one tensor, which is the plain operation.
func shapeOf(tensors []Buffer) uint64 {
	if len(tensors) == 1 {
		return 0
	}
	return digest.Of(1, lengths(tensors)...)
}
