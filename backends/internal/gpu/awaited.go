package gpu

import (
	"fmt"

	"lccl/backends"
	"lccl/internal/ranks"
)

func (e *execution) Awaited() ([]int, string) {
	me := e.comm.Rank()
	switch {
	case e.comparison != nil:
		return e.comparison.Awaited()
	case e.slot == nil && e.link.key != allRanks:
		return []int{e.link.key}, fmt.Sprintf("rank %d to connect its GPU", e.link.key)
	case e.slot == nil:
		return nil, "the ranks to connect their GPUs"
	case e.poller.isBlocked():
		return nil, fmt.Sprintf("the GPU of rank %d, whose driver is busy with another thread's call; no rank is known to be late", me)
	case e.launching.isOver() && !e.begun:
		return []int{me}, fmt.Sprintf("rank %d, whose stream is still busy with earlier work", me)
	case e.op.Kind == backends.WaitSignal && e.op.Peer != backends.AnySource:
		return []int{e.op.Peer}, fmt.Sprintf("a signal from rank %d", e.op.Peer)
	case e.op.Kind == backends.WaitSignal:
		return nil, "a signal from any rank"
	}
	if keeper, ok := e.slot.peek().(Synchronizer); ok && !e.launching.isOver() {
		if late := keeper.Late(); late != nil {
			return late, ranks.List(late) + " to reach it on the GPU"
		}
	}
	if e.confirmation != nil {
		if late := e.confirmation.late.Load(); late != nil {
			return late.ranks, late.words
		}
	}
	if peers := peersOf(e.op); peers != nil {
		return peers, "the GPU of " + ranks.List(peers) + ", to which it has been issued"
	}
	return nil, fmt.Sprintf("%s to finish it on rank %d's GPU; no rank is known to be late", e.slot.provider.Name(), me)
}
