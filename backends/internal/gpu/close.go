package gpu

import (
	"context"
	"errors"
	"sync"

	"lccl/backends"
	"lccl/backends/internal/housekeeping"
)

func (c *communicator) Close() (err error) {
	c.closing.Do(func() {
		replaying := c.replays.finish()
		var cause error = backends.Faultf(backends.ErrClosed, nil, "rank %d has left the group", c.Rank())
		failure := c.host.Err()
		if failure != nil {
			cause = failure
		}
		c.mu.Lock()
		c.closed.Store(&cause)
		c.mu.Unlock()
		if c.unfinished.Load() > 0 || replaying || !errors.Is(cause, backends.ErrClosed) {
			c.abortEngines(cause)
		}
		c.end(cause)
		c.connecting.Wait()
		c.stopCheckers(cause)
		c.closeEngines(cause)
		c.xids.Close()
		if c.ownsHost {
			err = c.host.Close()
		}
		if c.release != nil {
			c.release()
		}
	})
	return err
}

// stopCheckers also waits for the other background goroutines.
func (c *communicator) stopCheckers(cause error) {
	c.mu.Lock()
	for _, l := range c.links {
		if l.checker != nil {
			l.checker.host.Abort(l.inOwnTerms(cause))
			defer l.checker.close()
		}
	}
	c.mu.Unlock()
	c.background.Wait()
}

func (c *communicator) closeEngines(cause error) {
	ctx, cancel := context.WithTimeout(context.Background(), closeTime)
	defer cancel()
	var closers sync.WaitGroup
	closers.Go(func() { c.replays.close(ctx, cause) })
	if pages := c.latches.retire(); pages != nil {
		closers.Go(func() { housekeeping.Dispose(ctx, c.device, func() { freePages(pages) }) })
	}
	c.mu.Lock()
	for _, l := range c.links {
		for _, s := range l.slots {
			if s != nil {
				closers.Go(func() { c.closeEngine(ctx, s.take()) })
			}
		}
		if l.comparer != nil {
			_ = l.comparer.Close() // ours never fails
		}
		c.marks.release(l.tail)
	}
	predecessor := c.predecessor
	c.predecessor = nil
	c.mu.Unlock()
	if predecessor != nil {
		c.closeEngine(ctx, predecessor.Engine)
	}
	closers.Wait()
	_ = c.device.Do(c.marks.destroy) // a context that has failed frees nothing more
}
