package processgroup

import "time"

// A message or a tiny collective starts on its caller's thread, and gets a goroutine
// only if no waiter comes for it. PyTorch often starts one and waits at once, and
// waking a thread for nothing would cost several times the operation itself.
const (
	// claimTime is how long it waits for a waiter. An idle process's timers are up to a millisecond late.
	claimTime = 200 * time.Microsecond
	// tinyInput is the most that a tiny collective has as its input, in bytes.
	tinyInput = 2 << 10
)

// isTiny reports whether starting t costs less than handing it over.
func (t *task) isTiny() bool {
	return t.exclusive == nil && t.op.Sparse == nil && t.op.In.Size() <= tinyInput
}

// Help implements [work.Runner].
func (t *task) Help(patience time.Duration) {
	claimed := t.unclaimed != nil && t.unclaimed.Stop()
	if t.inQueue {
		t.group.help(t, patience)
		return
	}
	if !claimed {
		return
	}
	if done, err := t.step(min(patience, slice)); !done {
		go t.completeMessage()
	} else if callbacks := t.finish(err); callbacks != nil {
		go callbacks()
	}
}

// Hurry implements [work.Runner].
func (t *task) Hurry() {
	if t.unclaimed != nil && t.unclaimed.Stop() {
		go t.runUnclaimed()
	}
}

func (t *task) awaitClaim() { t.unclaimed = time.AfterFunc(claimTime, t.runUnclaimed) }

func (t *task) runUnclaimed() {
	if t.inQueue {
		t.group.serve()
	} else {
		t.completeMessage()
	}
}

func (t *task) completeMessage() {
	if callbacks := t.finish(t.complete()); callbacks != nil {
		callbacks()
	}
}
