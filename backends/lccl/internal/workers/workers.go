package workers

import (
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends/lccl/internal/spin"
)

// linger is how long a helper waits for more work: several turns of a large collective.
const linger = 100 * time.Microsecond

// A Pool runs the stripes of one job, again and again, on its caller and on helpers.
//
// Stripes are claimed, not assigned, so the caller never waits for a helper that has not got a core.
type Pool struct {
	job func(stripe int)

	unclaimed, unfinished atomic.Int32
	helpers               atomic.Int32
	failure               atomic.Pointer[any]
	running               sync.WaitGroup
}

// New returns a pool that has no goroutine yet.
func New(job func(stripe int)) *Pool { return &Pool{job: job} }

// Do returns when the job has run for each of the stripes. One goroutine at a time calls it.
func (c *Pool) Do(stripes int) {
	c.unfinished.Store(int32(stripes))
	c.unclaimed.Store(int32(stripes))
	for int(c.helpers.Load()) < stripes-1 {
		c.helpers.Add(1)
		c.running.Go(c.help)
	}
	c.work()
	for c.unfinished.Load() > 0 {
		await(func() bool { return c.unfinished.Load() == 0 })
	}
	if p := c.failure.Swap(nil); p != nil {
		panic(*p)
	}
}

func await(ready func() bool) bool {
	p := spin.For(linger, false)
	return spin.Manner{Spin: true, Goroutines: true}.Poll(&p, ready)
}

func (c *Pool) help() {
	defer c.helpers.Add(-1)
	for await(func() bool { return c.unclaimed.Load() > 0 }) {
		c.work()
	}
}

func (c *Pool) work() {
	for left := c.unclaimed.Load(); left > 0; left = c.unclaimed.Load() {
		if c.unclaimed.CompareAndSwap(left, left-1) {
			c.run(int(left - 1))
		}
	}
}

// run passes a panic on to Do's caller, as one on a helper would end the process.
func (c *Pool) run(stripe int) {
	defer func() {
		if p := recover(); p != nil {
			c.failure.Store(new(p))
		}
		c.unfinished.Add(-1)
	}()
	c.job(stripe)
}

// Close returns when the helpers, which end by themselves, have.
func (c *Pool) Close() { c.running.Wait() }
