package gpu

import (
	"cmp"
	"errors"
	"time"

	"lccl/backends"
	"lccl/backends/internal/ptx"
)

// An execution puts an operation on its stream between two events, and meanwhile has
// the host compare it with the other ranks'. It is done when both of those are.
//
// A collective is compared once this rank's device has reached it, so a rank that is late
// for the comparison is one whose program or whose stream is late for the operation.
type execution struct {
	comm *communicator
	op   *backends.Op
	link *link
	slot *slot // once it has connected
	// canCompare is set once the link's first slot has connected.
	canCompare bool
	callback   uint64
	capturing  *capturing // nil unless its stream is being captured

	launching, comparing turn
	comparison           backends.Execution // nil until it begins, and once it has ended

	latch        *latch // nil until it is being enqueued, or if it needs none
	fills        []ptx.Fill
	confirmation *check // nil unless its engine is a [Spoiler]'s

	poller     poller
	flattener  flattener
	form       Op
	start, end *mark
	enqueued   bool
	begun      bool // the device has reached start
	elapsed    time.Duration
	pause      time.Duration
}

// A turn is a place in a queue.
type turn struct{ after, over chan struct{} }

func queueAt(last *chan struct{}) turn {
	t := turn{after: *last, over: make(chan struct{})}
	*last = t.over
	return t
}

func (t *turn) hasCome() bool { return isClosed(t.after) }
func (t *turn) isOver() bool  { return t.over == nil }

func (t *turn) pass() {
	if t.over != nil {
		close(t.over)
	}
	*t = turn{}
}

// keyOf returns that of the link which op needs.
func keyOf(op *backends.Op) int {
	if op.Kind == backends.Send || op.Kind == backends.Recv {
		return op.Peer
	}
	return allRanks
}

// The pauses between looks at the device. The longest adds little to an operation that has needed it.
const (
	firstPause   = 20 * time.Microsecond
	longestPause = 2 * time.Millisecond
)

// mayCompare also holds while the launch waits, since that is for a rank that only the comparison can name.
func (e *execution) mayCompare() bool {
	if e.comparing.isOver() || !e.comparing.hasCome() {
		return false
	}
	return e.comparison != nil || e.begun || e.poller.isBlocked() || e.canCompare && !e.launching.isOver()
}

func (e *execution) compare(patience time.Duration) (err error) {
	if e.comparison == nil {
		if e.comparison, err = e.link.comparer.Compare(e.op); err != nil {
			return err
		}
	}
	done, err := e.comparison.Advance(patience)
	if done {
		e.comparison = nil
		e.comparing.pass()
	}
	if done && err == nil && e.latch != nil && e.confirmation == nil {
		e.comm.latches.open(e.latch)
	}
	return err
}

func (e *execution) timeout() time.Duration { return cmp.Or(e.op.Launch.Timeout, defaultTimeout) }

// needsSecond reports whether op is for the policy's second provider, given the first slot of its link.
func (c *communicator) needsSecond(first *slot, op *backends.Op) bool {
	if c.second == nil || first.provider == c.second {
		return false
	}
	return op.Access != nil && !mayOwn(first, op.Access.Window) ||
		c.lenient && op.Kind.IsCollective() && first.provider.Check(c.device, op) != nil
}

func (e *execution) withEngine(f func(Engine) error) error {
	return e.judge(e.comm.useEngine(e.slot, f))
}

// judge returns what the execution is to make of an error of its engine or its device.
func (e *execution) judge(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, backends.ErrMismatch) && !e.comparing.isOver() && e.launching.isOver() {
		e.begun = true
		return errHeldBack
	}
	e.comm.awaitCause(err)
	// A library sees only a broken connection. The comparison can name a rank that has left in good order.
	if fault, ok := errors.AsType[*backends.Fault](err); ok && fault.Ranks == nil && errors.Is(err, backends.ErrPeerLost) && e.mayCompare() {
		if named := e.compare(10 * longestPause); named != nil {
			return named
		}
	}
	return e.link.inGroupsTerms(err)
}

// errHeldBack stands for an engine's mismatch, which the comparison is about to put in better words.
var errHeldBack = errors.New("held back")

// A poller looks at the device on another goroutine. Any call of the driver can block behind another
// thread's, such as a cudaFree that waits for this very operation, and its timeout must still fire.
type poller struct {
	pending chan report // nil between looks
	asked   time.Time
}

func (l *poller) isBlocked() bool { return l.pending != nil && time.Since(l.asked) >= blockedAfter }
