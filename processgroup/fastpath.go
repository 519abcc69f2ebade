package processgroup

import (
	"cmp"

	"lccl/backends"
)

// TryAllReduce is Try for an [AllReduceInto] of contiguous host memory. It is for
// bindings: making the Request would be a fifth of a small operation's time.
func (g *Group) TryAllReduce(out, in []byte, dtype backends.DType, op backends.ReduceOp) (*Work, error) {
	g.mu.Lock()
	if entered.count.Load() == 0 && g.isFree() && g.tryFastPath(out, in, dtype, op) {
		g.mu.Unlock()
		return nil, nil
	}
	return g.allReduceAsUsual(out, in, dtype, op)
}

// isFree reports whether a collective that is issued outside any callback can start at once. The caller holds mu.
func (g *Group) isFree() bool {
	return g.queue.freeAt(len(g.queue.turns)) && g.refusal == nil && !g.leaving.Load()
}

// allReduceAsUsual releases mu.
func (g *Group) allReduceAsUsual(out, in []byte, dtype backends.DType, op backends.ReduceOp) (*Work, error) {
	output, outErr := backends.Bytes(out, dtype)
	input, inErr := backends.Bytes(in, dtype)
	if err := cmp.Or(inErr, outErr); err != nil {
		g.mu.Unlock()
		return nil, g.opError(backends.AllReduce.String(), 0, err)
	}
	r := AllReduceInto(output, input, op)
	return g.tryCollective(&r)
}

// tryFastPathFor is tryFastPath for any request.
func (g *Group) tryFastPathFor(r *Request) bool {
	op := &r.op
	return op.Kind == backends.AllReduce && op.Shape == 0 && op.Compression == 0 && op.Residual == nil &&
		op.Out.DType() == op.In.DType() && !r.hasFactor && r.timeout >= 0 &&
		g.tryFastPath(op.Out.Flat(), op.In.Flat(), op.In.DType(), op.Reduce)
}

// tryFastPath runs a small all-reduce without building a task or taking the queue, which would cost
// as much as the operation itself. What it lets through would pass [Request.check].
//
// The caller holds mu, and the queue is free. It returns false, having written nothing, if the operation
// does not qualify or a peer has not arrived within a few microseconds. The caller then runs it as usual.
func (g *Group) tryFastPath(out, in []byte, dtype backends.DType, op backends.ReduceOp) bool {
	size := len(in)
	if size == 0 || size > g.fastPathLimit || len(out) != size || !dtype.Supports(op) || op == PremulSum ||
		size&(dtype.Size()-1) != 0 || !g.fastPath.Publish(g.numbered+1, dtype, op, in) {
		return false
	}
	now := g.recorder.clock.Now() // the rank would only be waiting
	if !g.fastPath.Finish(out, in) {
		return false
	}
	g.issued++
	g.numbered++
	g.recorder.addInstant(now, g.numbered, size, dtype, op)
	return true
}
