package gpu

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/internal/bug"
)

// A checker opens the latches of a link's operations, in order. It never calls the driver, where
// another thread may be waiting for these very operations.
//
// It compares the ranks' collectives as soon as they are issued. The host usually runs ahead of the device,
// so a stream then finds its latch open. An execution compares its collective again once the device has
// reached it, which opens the latch too, and is what reports a mismatch or a late rank.
//
// The operation of a [Spoiler] needs a confirmation, which only the checker gives. A rank joins that
// comparison only once its own kernel has ended, and it has then found that it has not aborted. So when the
// comparison succeeds, no rank's kernel has seen an abort. For messages, see [checker.confirmMessages].
type checker struct {
	comm *communicator
	host Host

	mu      sync.Mutex
	queue   []*check
	serving bool

	// The goroutine that serves owns these.
	failure error
	// lingering has the host's messages that no check waits for.
	lingering []backends.Execution
}

// A check is one operation's. It has copies, since the execution may end first.
type check struct {
	op       backends.Op
	messages []checkedMessage
	latch    *latch
	confirms bool

	outcome atomic.Pointer[error]
	late    atomic.Pointer[lateRanks]
}

type lateRanks struct {
	ranks []int
	words string
}

// submit is called in the order of the link's operations.
func (k *checker) submit(op *backends.Op, members []int, g *latch, confirms bool) *check {
	c := &check{op: *op, messages: checkedMessagesOf(op, k.comm.Rank(), members), latch: g, confirms: confirms}
	c.op.InCounts, c.op.OutCounts = slices.Clone(op.InCounts), slices.Clone(op.OutCounts)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.queue = append(k.queue, c); !k.serving {
		k.serving = k.comm.inBackground(k.serve)
	}
	return c
}

func (k *checker) serve() {
	for c := k.next(); c != nil; c = k.next() {
		if k.failure == nil {
			k.failure = bug.Guard(func() error { return k.run(c) })
		}
		outcome := k.failure
		if c.outcome.Store(&outcome); outcome == nil {
			k.comm.latches.open(c.latch)
		}
	}
}

func (k *checker) next() (c *check) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.serving = len(k.queue) > 0; k.serving {
		c, k.queue[0] = k.queue[0], nil
		k.queue = k.queue[1:]
	}
	return c
}

// checkPatience is how long a checker waits on its host at a time.
const checkPatience = 50 * time.Millisecond

// run ends at the latest when the engines are aborted.
func (k *checker) run(c *check) error {
	if !c.op.Kind.IsCollective() {
		return k.confirmMessages(c)
	}
	for began := time.Now(); c.confirms; napSince(began) {
		reached := c.latch.isReached()
		if err := context.Cause(k.comm.life); err != nil { // second, as it ends before any kernel is aborted
			return err
		}
		if reached {
			break
		}
	}
	comparison, err := k.host.Compare(&c.op)
	for done := err != nil; !done; {
		if done, err = comparison.Advance(checkPatience); !done {
			ranks, words := comparison.Awaited()
			c.late.Store(&lateRanks{slices.Clone(ranks), words})
		}
	}
	return err
}

// close follows the abort of the host, and the end of the goroutine.
func (k *checker) close() {
	for _, e := range k.lingering {
		abandon(e)
	}
	_ = k.host.Close() // ours never fails
}
