package processgroup

import (
	"cmp"

	"lccl/backends"
)

// TryAllReduce is Try for an [AllReduceInto] of contiguous host memory. It is for
// bindings: making the Request would be a fifth of a small operation's time.
func (g *Group) TryAllReduce(out, in []byte, dtype backends.DType, op backends.ReduceOp) (*Work, error) {
	g.mu.Lock()
	if entered.count.Load() == 0 && g.isFree() && g.sprint(out, in, dtype, op) {
		g.mu.Unlock()
		return nil, nil
	}
	return g.allReduceAsUsual(out, in, dtype, op)
}

// isFree reports whether a collective that is issued outside any callback can start at once. The caller holds mu.
func (g *Group) isFree() bool {
	return g.lane.freeAt(len(g.lane.queue)) && g.refusal == nil && !g.leaving.Load()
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

// sprintFor is sprint for any request.
func (g *Group) sprintFor(r *Request) bool {
	op := &r.op
	return op.Kind == backends.AllReduce && op.Shape == 0 && op.Out.DType() == op.In.DType() && !r.hasFactor && r.timeout >= 0 &&
		g.sprint(op.Out.Flat(), op.In.Flat(), op.In.DType(), op.Reduce)
}

// sprint runs an all-reduce by the backend's shortcut, if that is for it and the other ranks are
// all but there. The caller holds mu and an idle lane, and after false runs it as usual.
//
// The usual way would double the time of such an operation. What is let through here passes [Request.check].
func (g *Group) sprint(out, in []byte, dtype backends.DType, op backends.ReduceOp) bool {
	size := len(in)
	if size == 0 || size > g.sprintLimit || len(out) != size || !dtype.Supports(op) || op == PremulSum ||
		size&(dtype.Size()-1) != 0 || !g.sprinter.SetOff(g.numbered+1, dtype, op, in) {
		return false
	}
	now := g.recorder.clock.Now() // the rank would only be waiting
	if !g.sprinter.Finish(out, in) {
		return false
	}
	g.issued++
	g.numbered++
	g.recorder.addInstant(now, g.numbered, size, dtype, op)
	return true
}
