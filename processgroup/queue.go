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
// finishes past a place, except what that place's own callback issues. See [Place].
type queue struct {
	busy    bool  // someone is running a task
	called  bool  // a goroutine is on its way to serve
	rewound bool  // a callback has issued a collective, so nothing starts past a place
	current *task // the oldest, once it has been taken from turns, until it has finished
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

// take makes the head, which is not nil, the current task, for the caller to run.
func (g *Group) take() *task {
	q := &g.queue
	if q.busy = true; q.current == nil {
		t := q.turns[0].task
		g.rewindFor(t)
		g.startEarly()
		q.remove(0)
		q.tasks--
		q.current = t
	}
	return q.current
}

func (q *queue) remove(position int) {
	if position > 0 || len(q.turns) == 1 {
		q.turns = slices.Delete(q.turns, position, position+1)
		return
	}
	q.turns[0] = turn{}
	q.turns = q.turns[1:]
}

// takeQueued removes the places, and removes and returns the tasks that have not started. The
// others are left to be run in order, which is how the backend lets go of their buffers.
func (q *queue) takeQueued() (tasks []*task) {
	q.turns = slices.DeleteFunc(q.turns, func(turn turn) bool {
		if turn.task == nil {
			turn.place.queued = false
		} else if !turn.task.early {
			tasks = append(tasks, turn.task)
		}
		return turn.task == nil || !turn.task.early
	})
	q.tasks = len(q.turns)
	q.stopWatchdog()
	return tasks
}

func (g *Group) enqueue(t *task) (*Work, error) {
	g.allowOverlap(t)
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
	at := q.position(t.origin.place)
	q.turns = slices.Insert(q.turns, at, turn{task: t})
	if q.tasks++; q.freeAt(at) && t.isTiny() {
		g.startHere(t)
	} else {
		g.call()
	}
	return t.work, nil
}

// startHere does as much of t as needs no waiting. The caller holds mu, and no one has t's Work.
func (g *Group) startHere(t *task) {
	q := &g.queue
	g.take()
	g.mu.Unlock()
	done, err := t.step(0)
	if done {
		t.finish(err)
	}
	g.mu.Lock()
	if done {
		q.current = nil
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
	if g.startEarly(); q.busy || q.called {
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
		for callbacks == nil && q.head() != nil {
			t := g.take()
			g.mu.Unlock()
			callbacks = t.finish(t.complete())
			g.mu.Lock()
			q.current = nil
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
	g.take()
	g.mu.Unlock()
	done, err := t.step(min(patience, slice))
	if done {
		if callbacks := t.finish(err); callbacks != nil {
			go callbacks() // not here: they may outlast the waiter's patience, or need a lock that it holds
		}
	}
	if g.mu.Lock(); done {
		q.current = nil
	}
	g.release()
}
