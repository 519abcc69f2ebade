package processgroup

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"lccl/internal/threads"
	"lccl/work"
)

// A Place is a callback's place in a group's order of collectives. A Work's own callbacks
// get theirs as they are added; [Group.Reserve] is for a framework that has futures of its own.
//
// Whether a callback runs at once, because its operation is already done, or later on another
// thread, is a race that differs from rank to rank. In the first case, what it issues comes
// after all that was issued before it was added, and before the rest. A place gives the second
// case the same order: it holds up later collectives until its callback has returned.
//
// That is safe only if the callback follows collectives of the same group, which are ahead of
// its place. A message, or another group's collective, might itself be waiting for what the
// place held up. So their callbacks hold up nothing, and what they issue is marked: if a race
// gives the ranks different orders, a marked collective meets an unmarked one, which is a mismatch.
//
// The zero Place is for such a callback.
type Place struct {
	group *Group // in whose order it is, if any
	// queued is whether it holds up that group's queue. The group's mu guards it.
	queued bool
	// follows has the footprint of each collective that the callback follows.
	follows []*footprint
	// forwards is set for a framework's callback, in which the program's own may or may not run. It marks nothing.
	forwards bool

	// parent was running when the place was made, and outer is running around it. Either may wait for it.
	parent atomic.Pointer[Place]
	outer  *Place
	// previous is what thread was in before it entered this place.
	previous *Place
	thread   int
	giveBack func() // the thread
	left     atomic.Bool
}

// entered has the place that each thread is in. No other goroutine can be on a
// locked thread, or on one that C is using, so the thread tells who is a callback.
var entered struct {
	count  atomic.Int32 // of places, so that the usual call needs neither the lock nor its thread's id
	places sync.Map     // from a thread's id to its innermost *Place
}

func currentPlace() *Place {
	if entered.count.Load() == 0 {
		return nil
	}
	p, _ := entered.places.Load(unix.Gettid())
	place, _ := p.(*Place)
	return place
}

// An origin says who is issuing an operation.
type origin struct {
	place    *Place // the caller's, in the group that it is calling, if it has one
	callback bool
	marked   bool
}

// originIn returns the caller's origin in g.
func originIn(g *Group) (o origin) {
	current := currentPlace()
	if current == nil {
		return o
	}
	o.callback, o.place = true, current.in(g)
	for p := current; p != nil && p.group != g && !o.marked; p = p.outer {
		o.marked = !p.forwards
	}
	return o
}

// in returns the nearest place in g whose callback may be waiting for p's.
func (p *Place) in(g *Group) *Place {
	if p == nil || p.left.Load() {
		return nil
	}
	if p.group == g {
		return p
	}
	parent := p.parent.Load()
	if found := parent.in(g); found != nil || parent == p.outer {
		return found
	}
	return p.outer.in(g)
}

// Place implements [work.Runner].
func (t *task) Place(forwards bool) work.Place {
	p := t.group.reserve(t)
	p.forwards = forwards
	return p
}

// Reserve returns the place for a callback that is being added now, and will run once all
// of works are done. Those that are done may be left out. The place must be entered and left.
func (g *Group) Reserve(works ...*Work) *Place {
	tasks := make([]*task, len(works))
	for i, w := range works {
		tasks[i] = taskOf(w)
	}
	return g.reserve(tasks...)
}

// Delegate returns a place in which another goroutine acts for the calling callback, or nil outside any.
func Delegate() *Place {
	if current := currentPlace(); current != nil {
		return &Place{outer: current, forwards: true}
	}
	return nil
}

func taskOf(w *Work) *task { return work.RunnerOf(w).(*task) }

func (g *Group) reserve(after ...*task) *Place {
	p, parent := new(Place), currentPlace()
	p.parent.Store(parent)
	if slices.ContainsFunc(after, func(t *task) bool { return t.group != g || !t.inQueue }) {
		return p
	}
	p.group = g
	for _, t := range after {
		p.follows = append(p.follows, t.footprint)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refusal != nil {
		return p
	}
	q := &g.queue
	at := q.position(parent.in(g))
	for i := at; i < len(q.turns); i++ { // one callback may add another to a collective that is behind it
		if t := q.turns[i].task; t != nil && slices.Contains(after, t) {
			at = i + 1
		}
	}
	q.turns, p.queued = slices.Insert(q.turns, at, turn{place: p}), true
	return p
}

// Enter makes what this thread issues the callback's, until [Place.Leave] on the same thread.
func (p *Place) Enter() {
	p.giveBack = threads.Take()
	runtime.LockOSThread()
	p.previous, p.thread = currentPlace(), unix.Gettid()
	p.outer = cmp.Or(p.outer, p.previous)
	entered.count.Add(1)
	entered.places.Store(p.thread, p)
	if p.group == nil {
		return
	}
	// A callback that runs inside an earlier one must not have to wait for that one's place.
	g := p.group
	g.mu.Lock()
	defer g.mu.Unlock()
	for outer := p.outer; outer != nil && p.queued; outer = outer.outer {
		if outer.group == g && outer.queued && g.queue.position(outer) < g.queue.position(p) {
			g.queue.remove(g.queue.position(outer))
			g.queue.turns = slices.Insert(g.queue.turns, g.queue.position(p)+1, turn{place: outer})
			g.call()
		}
	}
}

// IsCurrent reports whether p is the last place that this thread has entered and not left.
func (p *Place) IsCurrent() bool { return currentPlace() == p }

// Leave lets the collectives behind p go on.
func (p *Place) Leave() {
	if p.previous != nil {
		entered.places.Store(p.thread, p.previous)
	} else {
		entered.places.Delete(p.thread)
	}
	entered.count.Add(-1)
	runtime.UnlockOSThread()
	p.giveBack()
	p.left.Store(true)
	p.parent.Store(nil) // or a long run of callbacks would keep all its places
	p.vacate()
}

// vacate takes p out of its group's queue.
func (p *Place) vacate() {
	g := p.group
	if g == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if p.queued {
		g.queue.remove(g.queue.position(p))
		p.queued = false
		g.call()
		g.noteProgress()
	}
}
