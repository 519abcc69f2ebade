package queue

import (
	"sync/atomic"
	"time"

	"lccl/internal/clock"
)

// Programs often start an operation and wait for it at once, and waking a goroutine for nothing would cost several
// times a small operation. So such a task starts on its caller's thread, and is then left for a waiter to claim.
// It gets a goroutine if none comes soon, or as soon as someone polls it or adds a callback.

const (
	// claimTime is how long a task waits for a waiter. An idle process's timers are up to a millisecond late.
	claimTime = 200 * time.Microsecond
	// tinyInput is the most input, in bytes, of a collective that would never gain from a goroutine's head start.
	tinyInput = 2 << 10
	// A collective of at most smallInput bytes on one host, whose waiter is expected, may take briefTime of its call to end there.
	smallInput, briefTime = 128 << 10, 20 * time.Microsecond
)

// A claim is a task's state for being claimed.
type claim struct {
	// issuedAt is when the caller of an asynchronous one went on. It is set under mu, before any waiter has the task.
	issuedAt clock.Instant
	// Whoever clears unclaimed sees to it that the task is run.
	unclaimed atomic.Bool
}

// claims is a fifo's state for that. The queue's mu guards the timer.
type claims struct {
	// prompt is set once the latest task has been waited for within claimTime. One that has then ended in its call leaves it set.
	prompt atomic.Bool
	// The timer is left running when a task is claimed, as setting it again would wake one of Go's threads.
	timer *time.Timer
	due   bool
}

// expectsClaim guesses from the last task whether a waiter will come at once for a collective with so
// many bytes of input. If the program computes meanwhile, a large one must not be kept waiting.
func (c *claims) expectsClaim(input int) bool { return c.prompt.Load() || input <= tinyInput }

// noteWaiter is called as a caller begins to wait for t.
func (t *Task) noteWaiter(now clock.Instant) {
	if t.issuedAt != 0 && now.Sub(t.issuedAt) < claimTime {
		t.fifo.claims.prompt.Store(true)
	}
}

// leaveUnclaimed ends the caller's hold on the fifo, whose only task has started.
func (f *fifo) leaveUnclaimed() {
	f.busy = false
	f.current.unclaimed.Store(true)
	switch c := &f.claims; {
	case c.timer == nil:
		c.timer = time.AfterFunc(claimTime, f.serveUnclaimed)
	case !c.due:
		c.timer.Reset(claimTime)
	}
	f.claims.due = true
}

func (f *fifo) serveUnclaimed() {
	f.queue.mu.Lock()
	defer f.queue.mu.Unlock()
	t := f.current
	if f.claims.due = false; t == nil || !t.unclaimed.Load() {
		return
	}
	if left := claimTime - clock.Now().Sub(t.issuedAt); left > 0 { // the timer was set for an earlier task
		f.claims.due = true
		f.claims.timer.Reset(left)
	} else if t.unclaimed.Swap(false) {
		f.call()
	}
}

// hurry is for one who wants the outcome but will not help, so that the task does not wait for help.
func (t *Task) hurry() {
	if t.parks {
		t.hurryMessage()
	} else if t.unclaimed.Swap(false) {
		go t.queue.background.serve(t.fifo)
	}
}

// hurryMessage is [Task.hurry] for a task that parks. The caller may just have started its timeout.
func (t *Task) hurryMessage() {
	q, m := t.queue, &t.queue.messages
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, isParked := m.parked[t]; !isParked {
		return
	}
	if awaited, timed := t.waiting.state(); awaited || timed && t.alarm == nil {
		t.unpark()
		t.fifo.call()
	}
	if m.start != nil && m.start.Stop() {
		go q.background.moveMessages()
	}
}
