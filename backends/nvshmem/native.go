package nvshmem

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/backends/nvshmem/internal/library"
)

// A native runs NVSHMEM's own collectives for an engine, a piece at a time.
//
// Nothing can end one of those but its peers. So each is launched only once the hosts have met, and have
// found that all ranks are alive, mean the same call, and have their pieces staged. Until then a failure
// is like any other. If a rank fails after that, the others' kernels may spin for good: hence they have a
// stream and memory of their own, so that the operation still ends with an error, and its stream goes on.
type native struct {
	team       *team
	nativeTeam *nativeTeam
	host       gpu.Host

	life    context.Context // ends with the engine's failure
	end     context.CancelCauseFunc
	waiting sync.WaitGroup
	// late has the ranks, as a []int, that the next launch is waiting for.
	late atomic.Value
}

// partAlignment is that of each rank's part of a box.
const partAlignment = ptx.Vector

// newNative is called by all ranks. Either all get one, or all get the obstacle.
func newNative(ctx context.Context, s *gpu.Setup, t *team) (_ *native, obstacle string, err error) {
	n := &native{team: t}
	if n.nativeTeam, obstacle, err = t.acquireNativeTeam(ctx, s); n.nativeTeam == nil {
		return nil, obstacle, err
	}
	if n.host, err = gpu.Subgroup(ctx, s.Host, "nvshmem", nil); err != nil {
		return nil, "", err
	}
	n.life, n.end = context.WithCancelCause(context.Background())
	return n, "", nil
}

func (n *native) close() {
	n.nativeTeam.idle.Store(n.life.Err() == nil)
	n.abort(backends.Faultf(backends.ErrClosed, nil, "rank %d has left the group", n.team.rank))
	n.waiting.Wait()
	_ = n.host.Close() // it never fails
}

func callOf(op *gpu.Op) library.Call {
	if op.Reduce == 0 {
		return library.Call{Kind: op.Kind}
	}
	return library.Call{Kind: op.Kind, DType: op.DType, Reduce: op.Reduce}
}

// An agenda is what the ranks meet about.
type agenda struct {
	library.Call
	seq  uint64
	root int
	// longest is the size of the longest part: at first of this rank's, and after a meeting of any rank's.
	longest int
}

// collective returns the plan for op, which holds nothing that op points to. NVSHMEM
// takes only parts of one size, so all are padded to the longest that any rank has.
func (n *native) collective(op *gpu.Op) plan {
	ins, outs := slices.Clone(op.InParts), slices.Clone(op.OutParts)
	switch op.Kind {
	case backends.Broadcast:
		if ins, outs = nil, []gpu.Span{op.Out}; n.team.rank == op.Peer {
			ins, outs = []gpu.Span{op.In}, nil
		}
	case backends.AllReduce:
		ins, outs = []gpu.Span{op.In}, []gpu.Span{op.Out}
	case backends.AllGather:
		ins = []gpu.Span{op.In}
	case backends.ReduceScatter:
		outs = []gpu.Span{op.Out}
	default:
	}
	a := &agenda{callOf(op), op.Seq, op.Peer, max(gpu.Pieces(1, ins...), gpu.Pieces(1, outs...))}
	return once(func(s *launcher) { n.inBackground(s, func() error { return n.meet(a) }) }).
		then(once(func(s *launcher) { s.plan = s.then(n.pass(a, ins, outs)) }))
}

// pass returns the plan that takes ins through the boxes to outs, for an agenda on which the ranks have agreed.
func (n *native) pass(a *agenda, ins, outs []gpu.Span) plan {
	most := n.nativeTeam.boxSize / max(len(ins), len(outs), 1) / partAlignment * partAlignment
	count := (a.longest + most - 1) / most
	if a.Kind == backends.Barrier {
		count = 1
	}
	return plan{2 * count, func(s *launcher, step int) {
		i := step / 2
		size := (min(most, a.longest-i*most) + partAlignment - 1) / partAlignment * partAlignment
		if step%2 == 1 {
			for r, out := range outs {
				out = out.Piece(most, i)
				s.copy(out.Pointer, gpu.Span{Pointer: n.nativeTeam.target.Add(r * size), Size: out.Size})
			}
			return
		}
		for r, in := range ins {
			s.copy(n.nativeTeam.source.Add(r*size), in.Piece(most, i))
		}
		s.launch(func() error { return n.nativeTeam.staged.Record(s.stream) })
		n.inBackground(s, func() error { return n.run(s.engine, a, size) })
	}}
}

// inBackground makes the next step of s wait for f, which runs in a goroutine.
func (n *native) inBackground(s *launcher, f func() error) {
	if s.err != nil {
		return
	}
	outcome := make(chan error, 1)
	s.pending = outcome
	n.waiting.Go(func() {
		defer func() {
			if p := recover(); p != nil {
				outcome <- backends.Faultf(backends.ErrSystem, []int{n.team.rank}, "internal error in the nvshmem backend: %v", p)
			}
		}()
		outcome <- f()
	})
}

// run takes a piece from the source box to the target box, and returns once it is there.
func (n *native) run(e *engine, a *agenda, size int) error {
	t, c := n.team, n.nativeTeam
	n.late.Store([]int{t.rank})
	err := t.device.Do(func() error { return reach(n.life, c.staged) })
	// A rank that came early may have died or frozen while it waited. A second meeting shows that.
	for i := 0; i < 2 && err == nil; i++ {
		if err = e.err(); err == nil { // the copies of an engine that has stopped staged nothing
			err = n.meet(a)
		}
	}
	if err != nil {
		return err
	}
	err = t.lib.Launch(n.life, t.device, c.stream.Stream, library.Collective{
		Call: a.Call, Team: c.handle, Root: a.root, To: c.target, From: c.source, Size: size,
	})
	if err == nil {
		err = t.device.Do(func() error { return cmp.Or(c.stream.end.Record(c.stream.Stream), reach(n.life, c.stream.end)) })
	}
	if err != nil {
		t.lib.Break(cmp.Or(context.Cause(n.life), err)) // some of its calls wait for the whole device
	}
	return err
}

// meet returns nil once all ranks have come with the same agenda.
func (n *native) meet(a *agenda) error {
	const lookEvery = 10 * time.Millisecond
	seq, call := int64(a.seq), int64(a.root)<<24|int64(a.Kind)<<16|int64(a.DType)<<8|int64(a.Reduce)
	// The greatest of a number, and of its complement, are still complements only if all ranks have the same.
	words := []int64{seq, ^seq, call, ^call, int64(a.longest)}
	buffer := backends.Slice(words)
	n.late.Store([]int(nil))
	meeting, err := n.host.Start(&backends.Op{Kind: backends.AllReduce, DType: backends.Int64, Reduce: backends.Max, In: buffer, Out: buffer})
	for done := err != nil; !done; {
		var late []int
		if done, err = meeting.Advance(lookEvery); !done {
			late, _ = meeting.Awaited()
		}
		n.late.Store(late)
	}
	if err == nil && (words[0] != ^words[1] || words[2] != ^words[3]) {
		<-n.life.Done() // the comparison of the ranks is about to end the group, in better words
		return context.Cause(n.life)
	}
	a.longest = int(words[4])
	return err
}
