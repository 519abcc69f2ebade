package processgroup

import (
	"slices"
	"time"

	"lccl/backends"
)

// A lane runs collectives one after another. It has a goroutine only while it has
// something to run that no caller is running. The group's mu guards its fields.
//
// Its queue has tasks, and the places of callbacks that have not returned. Nothing
// passes a place, except what that place's own callback issues. See [Place].
type lane struct {
	busy    bool  // someone is running a task
	called  bool  // a goroutine is on its way to serve
	current *task // started and unfinished, when no one is running it
	queue   []turn
	tasks   int   // in the queue
	inline  *task // reused by synchronous calls

	// watchdog runs while the queue stands still behind the place blocker.
	watchdog *time.Timer
	blocker  *Place
}

// A turn is one entry of a lane's queue: a task, or else a place.
type turn struct {
	task  *task
	place *Place
}

// position returns where in the queue a caller's next turn goes: before its place, if it has one there, or else last.
func (l *lane) position(p *Place) int {
	if p == nil || !p.queued {
		return len(l.queue)
	}
	return slices.Index(l.queue, turn{place: p})
}

// freeAt reports whether a task at that position could start at once.
func (l *lane) freeAt(position int) bool { return position == 0 && !l.busy && l.current == nil }

// head returns the task that is to run next, if no place is before it.
func (l *lane) head() *task {
	if l.current != nil || len(l.queue) == 0 {
		return l.current
	}
	return l.queue[0].task
}

// next takes the head, which is not nil.
func (l *lane) next() *task {
	t := l.head()
	if l.current == nil {
		l.remove(0)
		l.tasks--
	}
	l.current = nil
	return t
}

func (l *lane) remove(position int) {
	if position > 0 {
		l.queue = slices.Delete(l.queue, position, position+1)
		return
	}
	l.queue[0] = turn{}
	l.queue = l.queue[1:]
}

// takeQueued empties the queue, and returns its tasks.
func (l *lane) takeQueued() (tasks []*task) {
	for _, turn := range l.queue {
		if turn.task != nil {
			tasks = append(tasks, turn.task)
		} else {
			turn.place.queued = false
		}
	}
	l.queue, l.tasks = nil, 0
	l.stopWatchdog()
	return tasks
}

func (g *Group) enqueue(t *task) (*Work, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.admit(t); err != nil {
		return nil, err
	}
	if t.exclusive == nil {
		g.issued++
	}
	t.inLane = true
	t.background()
	l := &g.lane
	if at := l.position(t.origin.place); l.freeAt(at) && t.isTiny() {
		g.startHere(t)
	} else {
		l.queue = slices.Insert(l.queue, at, turn{task: t})
		l.tasks++
		g.call()
	}
	return t.work, nil
}

// startHere does as much of t as needs no waiting. The caller holds mu, and no one has t's Work.
func (g *Group) startHere(t *task) {
	l := &g.lane
	l.busy = true
	g.mu.Unlock()
	done, err := t.step(0)
	if done {
		t.finish(err)
	}
	g.mu.Lock()
	if !done {
		l.current = t
	}
	if done || l.tasks > 0 {
		g.release()
		return
	}
	l.busy = false
	t.awaitClaim()
}

// call makes sure that someone will run the lane's tasks, or that a place does not hold them up for ever.
func (g *Group) call() {
	l := &g.lane
	if l.busy || l.called {
		return
	}
	switch blocked := l.tasks > 0 || len(l.queue) > 0 && g.leaving.Load(); {
	case l.head() != nil:
		l.stopWatchdog()
		l.called = true
		go g.serve()
	case !blocked:
		l.stopWatchdog()
	case l.blocker != l.queue[0].place:
		l.stopWatchdog()
		blocker := l.queue[0].place
		l.blocker, l.watchdog = blocker, time.AfterFunc(g.Timeout(), func() { g.reportStuck(blocker) })
	}
}

func (l *lane) stopWatchdog() {
	if l.blocker != nil {
		l.watchdog.Stop()
		l.blocker = nil
	}
}

// reportStuck fails the group if a callback has held up the queue for a whole timeout.
func (g *Group) reportStuck(p *Place) {
	g.mu.Lock()
	stuck := g.lane.blocker == p && p.queued && !g.lane.busy
	g.mu.Unlock()
	if stuck {
		_ = g.fail(backends.Faultf(backends.ErrTimeout, []int{g.rank},
			"on rank %d, a callback has not returned; does it wait for a collective that was issued after it?", g.rank))
	}
}

// release ends the caller's hold on the lane.
func (g *Group) release() {
	g.lane.busy = false
	if g.lane.current != nil || len(g.lane.queue) > 0 {
		g.lane.stopWatchdog() // a callback that has just run a collective is not stuck
		g.call()
	}
}

// serve runs the lane's tasks, unless a waiter has taken them over, up to the first that has callbacks.
func (g *Group) serve() {
	var callbacks func()
	l := &g.lane
	g.mu.Lock()
	if l.called = false; !l.busy {
		for l.busy = true; callbacks == nil && l.head() != nil; {
			t := l.next()
			g.mu.Unlock()
			callbacks = t.finish(t.complete())
			g.mu.Lock()
		}
		g.release()
	}
	g.mu.Unlock()
	if callbacks != nil {
		callbacks()
	}
}

// help lets a waiter run its own task, if that is next and no one else has begun.
func (g *Group) help(t *task, patience time.Duration) {
	l := &g.lane
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.busy || l.head() != t {
		return
	}
	l.busy = true
	l.next()
	g.mu.Unlock()
	done, err := t.step(min(patience, slice))
	if done {
		if callbacks := t.finish(err); callbacks != nil {
			go callbacks() // not here: they may outlast the waiter's patience, or need a lock that it holds
		}
	}
	if g.mu.Lock(); !done {
		l.current = t
	}
	g.release()
}
