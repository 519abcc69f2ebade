package gpu

import (
	"errors"
	"time"

	"lccl/backends"
)

// probe is a cheap Err, for operations.
func (c *communicator) probe() error {
	if closed := c.closed.Load(); closed != nil {
		return *closed
	}
	if c.xids.Fatal() {
		return c.fail(backends.Faultf(backends.ErrSystem, []int{c.Rank()}, "GPU %d of rank %d has failed", c.device.Ordinal, c.Rank()))
	}
	return c.host.Probe()
}

func (c *communicator) Err() error {
	if closed := c.closed.Load(); closed != nil {
		return *closed
	}
	return c.host.Err()
}

func (c *communicator) Abort(cause error) {
	if c.closed.Load() != nil {
		return
	}
	c.host.Abort(c.withXids(cause))
	// A rank that leaves in good order closes its engines in good order, unless an operation is cut short.
	if cause = c.host.Err(); !errors.Is(cause, backends.ErrClosed) {
		c.abortEngines(cause)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.links[allRanks]; l != nil && l.comparer != nil { // for the ranks that go on to need this one
		l.comparer.Abort(cause)
	}
}

// fail records cause, unless it is the echo of another, and releases the device. It returns the first cause.
func (c *communicator) fail(cause error) error {
	if c.Err() == nil {
		c.host.Abort(c.withXids(c.blame(cause)))
	}
	cause = c.Err()
	c.abortEngines(cause)
	return cause
}

// blame attributes an error that names no rank to this one.
func (c *communicator) blame(err error) error {
	if _, named := errors.AsType[*backends.Fault](err); named {
		return err
	}
	class := backends.ErrAborted
	if errors.Is(err, backends.ErrSystem) {
		class = backends.ErrSystem
	}
	return backends.Faultf(class, []int{c.Rank()}, "on rank %d, with GPU %d: %v", c.Rank(), c.device.Ordinal, err)
}

// withXids adds to a fault what the driver has reported of this rank's GPU.
func (c *communicator) withXids(err error) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if xids := c.xids.Report(); ok && xids != "" {
		return backends.Faultf(fault.Class, fault.Ranks, "%s; the driver reports %s for rank %d's GPU", fault.Detail, xids, c.Rank())
	}
	return err
}

// awaitCause gives the host a moment to learn why an engine has failed: a
// vendor's library sees a broken connection, but the host sees who has died.
func (c *communicator) awaitCause(err error) {
	const moment = 150 * time.Millisecond
	if errors.Is(err, backends.ErrMismatch) || errors.Is(err, backends.ErrTimeout) {
		return
	}
	for began := time.Now(); c.Err() == nil && time.Since(began) < moment; {
		time.Sleep(5 * time.Millisecond)
	}
}

// abortEngines releases the streams, but only once the program has been told: it may read an output
// as soon as its stream goes on. Every caller waits for that.
func (c *communicator) abortEngines(cause error) {
	c.aborting.Do(func() {
		c.announceAbort(cause)
		c.failureCallbacks.call(cause)
		c.latches.fail() // before the kernels are aborted, as they may end at a latch that is open
		c.mu.Lock()
		defer c.mu.Unlock()
		c.aborted = cause
		for _, l := range c.links {
			l.abort(cause)
		}
	})
}

// announceAbort tells the other ranks.
func (c *communicator) announceAbort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(cause) // first, so that no operation takes the end of its aborted kernels for success
	for _, l := range c.links {
		if l.comparer != nil {
			l.comparer.Abort(cause)
		}
	}
}
