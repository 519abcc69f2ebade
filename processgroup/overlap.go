package processgroup

import (
	"slices"

	"lccl/backends"
	"lccl/internal/bug"
	"lccl/internal/parts"
)

// Across hosts a collective spends most of its time waiting for the network, so the queue starts
// later ones meanwhile, if the backend is a [backends.Overlapper] and their memory is apart. They
// stay in the queue, and are advanced, timed and finished only when they have become the oldest.
//
// A collective behind a place is started held: it sends, but writes nothing until nothing can come
// before it any more. Most callbacks issue no collective, and then no time is lost. The first one
// that does has the backend rewind, which takes back the held ones, and the queue never passes a place
// again. All ranks rewind before the same collective, as they have the same order and know which
// collectives came from callbacks. How many each of them had started early is of no consequence.

// maxUnderWay bounds the collectives that a group has started and not finished.
const maxUnderWay = 64

// An overlap is a task's state for being under way beside others. The group's mu guards it.
type overlap struct {
	// footprint is nil for a task that must run alone. It is set before anyone has the Work.
	footprint *footprint
	// early is set once startEarly has started the task, and held until it has released it.
	early, held bool
	// refused is set if the backend would not start it early. It meets that error again in its turn.
	refused bool
}

// allowOverlap gives t a footprint, unless it must run alone.
func (g *Group) allowOverlap(t *task) {
	overlapper, ok := g.comm.(backends.Overlapper)
	// To pass a barrier is to know that every rank has finished what came before, callbacks included.
	if ok && t.exclusive == nil && t.op.Kind != backends.Barrier && overlapper.Overlaps(&t.op) &&
		!t.op.Out.Aliased() && !parts.Tangled(&t.op, g.rank, g.size) {
		t.footprint = footprintOf(&t.op, g.rank)
	}
}

// startEarly starts and releases all the collectives that it can. The caller holds mu.
func (g *Group) startEarly() {
	q := &g.queue
	if g.refusal != nil || q.current != nil && !q.current.early {
		return
	}
	behindPlace, underWay := false, 1 // current, or the next to be that
	for i, turn := range q.turns {
		t := turn.task
		if t == nil {
			if behindPlace = true; q.rewound {
				return
			}
			continue
		}
		if !t.early && (underWay == maxUnderWay || !q.mayStartEarly(i) || !g.startOneEarly(t, behindPlace)) {
			return
		}
		if underWay++; t.held && !behindPlace {
			t.held = false
			t.execution.(backends.Holder).Release()
		}
	}
}

// mayStartEarly is for the task at that position, before which all tasks are under way.
func (q *queue) mayStartEarly(position int) bool {
	t := q.turns[position].task
	f := t.footprint
	if f == nil || t.refused || t.resumed.Load() != nil || q.mustRewindFor(t) ||
		q.current != nil && f.conflicts(q.current.footprint) {
		return false
	}
	return !slices.ContainsFunc(q.turns[:position], func(earlier turn) bool {
		if earlier.task != nil {
			return f.conflicts(earlier.task.footprint)
		}
		// A callback may write any tensor of the operations that it follows.
		return slices.ContainsFunc(earlier.place.follows, func(theirs *footprint) bool {
			return theirs == nil || f.used.intersect(theirs.used)
		})
	})
}

func (g *Group) startOneEarly(t *task, held bool) bool {
	t.op.Seq, t.op.Held = g.numbered+1, held
	if t.refused = bug.Guard(func() (err error) {
		t.execution, err = g.comm.Start(&t.op)
		return err
	}) != nil; t.refused {
		t.unstart()
		return false
	}
	g.numbered++
	t.early, t.held = true, held
	t.recordStart()
	return true
}

func (t *task) unstart() {
	t.execution, t.op.Seq, t.op.Held, t.op.Laggard = nil, 0, false, 0
	t.early, t.held, t.started = false, false, 0
}

// mustRewindFor reports whether t is the first collective from a callback, if it is the next to start.
//
// A marked one counts too. It may have a place on some ranks only, if its callback runs inside another there.
func (q *queue) mustRewindFor(t *task) bool {
	return !q.rewound && (t.origin.place != nil || t.origin.marked)
}

// rewindFor is called as t becomes the oldest, so all that is under way is behind it, and held. The caller holds mu.
func (g *Group) rewindFor(t *task) {
	q := &g.queue
	if !q.mustRewindFor(t) {
		return
	}
	q.rewound = true
	if overlapper, ok := g.comm.(backends.Overlapper); ok {
		overlapper.Rewind()
	}
	for _, turn := range q.turns {
		if held := turn.task; held != nil && held.early {
			g.numbered--
			held.unstart()
			entry := g.recorder.of(held)
			entry.started, entry.seq = 0, 0
		}
	}
}
