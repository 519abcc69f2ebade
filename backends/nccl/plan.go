package nccl

import (
	"slices"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/nccl/internal/libnccl"
)

// plan sets e.group to the calls that make up op. NCCL's forms in place are those of [backends.Op].
func (e *engine) plan(op *gpu.Op) error {
	g, in, out := &e.group, op.In.Pointer, op.Out.Pointer
	g.Reset(elementsOf(op))
	switch op.Kind {
	case backends.Barrier:
		g.Add(libnccl.AllReduce, e.token, e.token, tokenSize, 0)
	case backends.Broadcast:
		g.Add(libnccl.Broadcast, out, out, op.Out.Size, op.Peer)
	case backends.AllReduce:
		g.Add(libnccl.AllReduce, in, out, op.In.Size, 0)
	case backends.Reduce:
		g.Add(libnccl.Reduce, in, out, op.In.Size, op.Peer)
	case backends.AllGather:
		e.planAllGather(op)
	case backends.ReduceScatter:
		e.planReduceScatter(op)
	case backends.Gather, backends.Scatter, backends.AllToAll:
		e.exchange(op.InParts, op.OutParts)
	case backends.Batch:
		for _, m := range op.Messages {
			if m.IsSend {
				e.send(m.Span, m.Peer)
			} else {
				e.receive(m.Span, m.Peer)
			}
		}
	default:
		return unsupportedf("NCCL has no %v", op.Kind)
	}
	return nil
}

func (e *engine) planAllGather(op *gpu.Op) {
	if areEqual(op.OutParts) {
		e.group.Add(libnccl.AllGather, op.In.Pointer, op.Out.Pointer, op.In.Size, 0)
		return
	}
	for r, part := range op.OutParts {
		e.send(op.In, r)
		e.receive(part, r)
	}
}

func (e *engine) planReduceScatter(op *gpu.Op) {
	if areEqual(op.InParts) {
		e.group.Add(libnccl.ReduceScatter, op.In.Pointer, op.Out.Pointer, op.Out.Size, 0)
		return
	}
	for r, part := range op.InParts {
		var to gpu.Span // only the root has one
		if r == e.rank {
			to = op.Out
		}
		e.group.Add(libnccl.Reduce, part.Pointer, to.Pointer, part.Size, r)
	}
}

func areEqual(parts []gpu.Span) bool {
	return !slices.ContainsFunc(parts, func(part gpu.Span) bool { return part.Size != parts[0].Size })
}

// exchange includes this rank's own part: NCCL copies it in the same kernel, or skips it if it is in place.
func (e *engine) exchange(outgoing, incoming []gpu.Span) {
	for r, part := range outgoing {
		e.send(part, r)
	}
	for r, part := range incoming {
		e.receive(part, r)
	}
}

func (e *engine) send(s gpu.Span, to int)      { e.group.Add(libnccl.Send, s.Pointer, 0, s.Size, to) }
func (e *engine) receive(s gpu.Span, from int) { e.group.Add(libnccl.Recv, 0, s.Pointer, s.Size, from) }
