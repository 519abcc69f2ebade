package gpu

import (
	"errors"
	"time"
)

// slowLaunch is how long a launch takes that is held up in the driver, and how often it is then looked after.
const slowLaunch = 100 * time.Millisecond

// guardLaunch looks for failures on another goroutine, if the caller is slow to call done. A launch waits while the
// driver's queue is full, which it stays if the operation's own first kernels wait for a dead or late rank.
func (e *execution) guardLaunch() (done func()) {
	c, s, l, launched := e.comm, e.slot, e.link, make(chan struct{})
	timer := time.AfterFunc(slowLaunch, func() {
		c.inBackground(func() {
			for c.life.Err() == nil {
				if err := c.probe(); err != nil {
					_ = c.fail(err)
					return
				}
				c.pollInBackground(s, l)
				select {
				case <-launched:
					return
				case <-time.After(slowLaunch):
				}
			}
		})
	})
	return func() {
		timer.Stop()
		close(launched)
	}
}

// pollInBackground fails the communicator if an engine has a failure, for a caller that is no execution. It returns
// at once, since the driver may hold up a poll, and does nothing while the slot's last is under way.
func (c *communicator) pollInBackground(s *slot, l *link) {
	if s.polling.Swap(true) {
		return
	}
	c.inBackground(func() {
		defer s.polling.Store(false)
		err := c.useEngine(s, func(engine Engine) error {
			_, err := engine.Poll()
			return err
		})
		// The execution that a Mismatch is about has better words for it.
		if _, others := errors.AsType[*Mismatch](err); err != nil && !others && c.life.Err() == nil {
			c.awaitCause(err)
			_ = c.fail(l.inGroupsTerms(err))
		}
	})
}
