package processgroup

import (
	"sync"
	"time"

	"lccl/internal/clock"
)

// A waitClock runs while anyone waits for a task. It is the clock of a message's timeout:
// a receive may be posted long before its message is due, which holds up no one.
type waitClock struct {
	mu      sync.Mutex
	waiters int
	watched bool // by someone whose waits cannot be seen
	since   clock.Instant
	total   time.Duration // up to since
}

// BeginWait implements [work.Runner].
func (c *waitClock) BeginWait() { c.change(func() { c.waiters++ }) }

// EndWait implements [work.Runner].
func (c *waitClock) EndWait() { c.change(func() { c.waiters-- }) }

// Watch implements [work.Runner].
func (c *waitClock) Watch() { c.change(func() { c.watched = true }) }

// change brings total up to date, applies f, and returns total.
func (c *waitClock) change(f func()) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := clock.Now()
	if c.waiters > 0 || c.watched {
		c.total += now.Sub(c.since)
	}
	c.since = now
	f()
	return c.total
}

func (c *waitClock) waited() time.Duration { return c.change(func() {}) }

// state reports whether a wait is going on that is sure to see the outcome, and whether any may be.
func (c *waitClock) state() (sure, maybe bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.waiters > 0, c.waiters > 0 || c.watched
}
