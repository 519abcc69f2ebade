package processgroup

import (
	"slices"
	"time"

	"lccl/backends"
)

// A queue runs collectives one after another. It has a goroutine only while it has
// something to run that no caller is running. The group's mu guards its fields.
//
// Its turns are tasks, and the places of callbacks that have not returned. Nothing
// passes a place, except what that place's own callback issues. See [Place].
type queue struct {
	busy    bool  // someone is running a task
	called  bool  // a goroutine is on its way to serve
	current *task // started and unfinished, when no one is running it
	turns   []turn
	tasks   int   // in the queue
	inline  *task // reused by synchronous calls

	// watchdog runs while the queue stands still behind the place blocker.
	watchdog *time.Timer
	blocker  *Place
}

// A turn is one entry of a queue: a task, or else a place.
type turn struct {
	task  *task
	place *Place
}

// position returns where in the queue a caller's next turn goes: before its place, if it has one there, or else last.
func (q *queue) position(p *Place) int {
	if p == nil || !p.queued {
		return len(q.turns)
	}
	return slices.Index(q.turns, turn{place: p})
}

// freeAt reports whether a task at that position could start at once.
func (q *queue) freeAt(position int) bool { return position == 0 && !q.busy && q.current == nil }

// head returns the task that is to run next, if no place is before it.
func (q *queue) head() *task {
	if q.current != nil || len(q.turns) == 0 {
		return q.current
	}
	return q.turns[0].task
}

// next takes the head, which is not nil.
func (q *queue) next() *task {
	t := q.head()
	if q.current == nil {
		q.remove(0)
		q.tasks--
	}
	q.current = nil
	return t
}

func (q *queue) remove(position int) {
	if position > 0 {
		q.turns = slices.Delete(q.turns, position, position+1)
		return
	}
	q.turns[0] = turn{}
	q.turns = q.turns[1:]
}

// takeQueued empties the queue, and returns its tasks.
func (q *queue) takeQueued() (tasks []*task) {
	for _, turn := range q.turns {
		if turn.task != nil {
			tasks = append(tasks, turn.task)
		} else {
			turn.place.queued = false
		}
	}
	q.turns, q.tasks = nil, 0
	q.stopWatchdog()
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
	t.inQueue = true
	t.background()
	q := &g.queue
	if at := q.position(t.origin.place); q.freeAt(at) && t.isTiny() {
		g.startHere(t)
	} else {
		q.turns = slices.Insert(q.turns, at, turn{task: t})
		q.tasks++
		g.call()
	}
	return t.work, nil
}

// startHere does as much of t as needs no waiting. The caller holds mu, and no one has t's Work.
func (g *Group) startHere(t *task) {
	q := &g.queue
	q.busy = true
	g.mu.Unlock()
	done, err := t.step(0)
	if done {
		t.finish(err)
	}
	g.mu.Lock()
	if !done {
		q.current = t
	}
	if done || q.tasks > 0 {
		g.release()
		return
	}
	q.busy = false
	t.awaitClaim()
}

// call makes sure that someone will run the queue's tasks, or that a place does not hold them up for ever.
func (g *Group) call() {
	q := &g.queue
	if q.busy || q.called {
		return
	}
	switch blocked := q.tasks > 0 || len(q.turns) > 0 && g.leaving.Load(); {
	case q.head() != nil:
		q.stopWatchdog()
		q.called = true
		go g.serve()
	case !blocked:
		q.stopWatchdog()
	case q.blocker != q.turns[0].place:
		q.stopWatchdog()
		blocker := q.turns[0].place
		q.blocker, q.watchdog = blocker, time.AfterFunc(g.Timeout(), func() { g.reportStuck(blocker) })
	}
}

func (q *queue) stopWatchdog() {
	if q.blocker != nil {
		q.watchdog.Stop()
		q.blocker = nil
	}
}

// reportStuck fails the group if a callback has held up the queue for a whole timeout.
func (g *Group) reportStuck(p *Place) {
	g.mu.Lock()
	stuck := g.queue.blocker == p && p.queued && !g.queue.busy
	g.mu.Unlock()
	if stuck {
		_ = g.fail(backends.Faultf(backends.ErrTimeout, []int{g.rank},
			"on rank %d, a callback has not returned; does it wait for a collective that was issued after it?", g.rank))
	}
}

// release ends the caller's hold on the queue.
func (g *Group) release() {
	g.queue.busy = false
	if g.queue.current != nil || len(g.queue.turns) > 0 {
		g.queue.stopWatchdog() // a callback that has just run a collective is not stuck
		g.call()
	}
}

// serve runs the queue's tasks, unless a waiter has taken them over, up to the first that has callbacks.
func (g *Group) serve() {
	var callbacks func()
	q := &g.queue
	g.mu.Lock()
	if q.called = false; !q.busy {
		for q.busy = true; callbacks == nil && q.head() != nil; {
			t := q.next()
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
	q := &g.queue
	g.mu.Lock()
	defer g.mu.Unlock()
	if q.busy || q.head() != t {
		return
	}
	q.busy = true
	q.next()
	g.mu.Unlock()
	done, err := t.step(min(patience, slice))
	if done {
		if callbacks := t.finish(err); callbacks != nil {
			go callbacks() // not here: they may outlast the waiter's patience, or need a lock that it holds
		}
	}
	if g.mu.Lock(); !done {
		q.current = t
	}
	g.release()
}
