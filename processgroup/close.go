package processgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"lccl/backends"
)

const (
	// closeGrace is how long Close lets a receive wait for its message, and how long Exit lets any operation go on.
	closeGrace = 500 * time.Millisecond
	// deviceGrace is how long Exit lets a GPU finish what it has been given. The
	// program may have waited for those operations in the order of a stream alone.
	deviceGrace = 5 * time.Second
	// quietWait is how long a rank that is leaving waits before it says for whom.
	quietWait = 3 * time.Second
)

var errDestroyed = backends.Faultf(backends.ErrClosed, nil, "this rank has destroyed the group")

// A departure is the state of a group that this rank is leaving. The group's mu guards it.
type departure struct {
	began time.Time
	// progress gets a token when something has ended that Close may be waiting for.
	progress chan struct{}
	// stalled has what each unfinished operation, here or on a GPU, last waited for.
	stalled map[*task]stall
	// hurried is when Exit was called, if it was.
	hurried time.Time
	// announced is set once the user has been told whom this rank waits for.
	announced bool
}

// A stall describes an operation that is waiting for other ranks.
type stall struct {
	name, who string
	ranks     []int
	awaitedMessage
	seq uint64
}

// An awaitedMessage is what tells which other end a send, a receive or a wait for a signal needs.
type awaitedMessage struct {
	kind      backends.Kind
	peer, tag int
}

// Close leaves the group in good order, which fails only those ranks that go on to need this one.
//
// It first finishes the collectives and sends that were issued, and their callbacks, for as long as
// the other ranks could still complete them, and at most for their timeouts. Then it waits until
// the others have its data. After a few seconds it logs whom it waits for. Receives that no message
// has matched by then, or within half a second, end with [backends.ErrClosed]. To give up
// work instead, call [Group.Abort] first.
//
// If an operation has failed and the program has not learnt of that, Close returns its error. The
// group is closed all the same: nothing touches its buffers, though callbacks may still be running.
func (g *Group) Close() error { return g.Shutdown(context.Background()) }

// Shutdown is Close, but gives up the unfinished operations when ctx ends.
func (g *Group) Shutdown(ctx context.Context) error { return g.close(ctx, func() {}) }

// Exit is Close for a process that is ending, and so must be prompt. Operations get half a second, or
// five on a GPU, and what is dropped or has failed unseen is logged. It still waits until the other ranks
// have the data of finished operations. While it waits, it calls alive about ten times a second.
func (g *Group) Exit(alive func()) {
	g.mu.Lock()
	g.departure.hurried = cmp.Or(g.departure.hurried, time.Now())
	g.mu.Unlock()
	if err := g.close(context.Background(), alive); err != nil {
		slog.Error(err.Error())
	}
}

func (g *Group) close(ctx context.Context, alive func()) (err error) {
	// A callback that closes the group is not to wait for itself.
	for p := currentPlace(); p != nil; p = p.outer {
		p.vacate()
	}
	g.closed.Do(func() {
		g.beginDeparture()
		stopAnswering := g.answerInquiries()
		cause := g.finishWork(ctx, alive)
		stopAnswering()
		flushErr := g.flush(ctx, alive)
		_ = g.fail(cause)
		g.drain()
		g.unregister()
		releaseErr := errors.Join(g.closeDevices(), g.leaveClique())
		err = cmp.Or(g.unseenFailure(flushErr), releaseErr)
		if ctx.Err() != nil && err != nil {
			err = withCause(ctx, err)
		}
	})
	return err
}

func (g *Group) beginDeparture() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.departure.began, g.departure.progress = time.Now(), make(chan struct{}, 1)
	g.departure.stalled = map[*task]stall{}
	g.leaving.Store(true)
	g.call() // for its watchdog, should a callback be stuck
}

// noteProgress wakes Close. The caller holds g's mu, though g may be the part of a group that serves a GPU.
func (g *Group) noteProgress() {
	if root := g.root(); root.leaving.Load() {
		select {
		case root.departure.progress <- struct{}{}:
		default:
		}
	}
}

// reviewAtClose is called after each step of an unfinished task, once its group is being closed.
func (t *task) reviewAtClose() {
	if t.isWait {
		return
	}
	t.Watch()
	s := stall{name: t.name(), seq: t.op.Seq}
	if t.group.device == nil {
		s.awaitedMessage = awaitedMessage{t.op.Kind, t.op.Peer, t.op.Tag}
	}
	s.ranks, s.who = t.execution.Awaited()
	g := t.group.root()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.departure.stalled[t] = s
}

func (t *task) forgetStall() {
	if g := t.group.root(); g.leaving.Load() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.departure.stalled, t)
	}
}

// finishWork waits for the operations that Close is to finish. It returns the cause with which the rest are to end.
func (g *Group) finishWork(ctx context.Context, alive func()) error {
	ticker := time.NewTicker(slice)
	defer ticker.Stop()
	inquirer := inquirer{group: g}
	defer inquirer.stop()
	for {
		onHost, onDevice := g.unfinished()
		g.mu.Lock()
		d, waits := g.departure, slices.Collect(maps.Keys(g.waits))
		g.mu.Unlock()
		waited, hurried := time.Since(d.began), time.Since(d.hurried)
		switch isExit := !d.hurried.IsZero(); {
		case !onHost && !onDevice && (len(waits) == 0 || (isExit || waited >= closeGrace) && holdAll(waits)):
			return errDestroyed
		case isExit && hurried >= closeGrace && (!onDevice || hurried >= deviceGrace):
			return backends.Faultf(backends.ErrClosed, nil, "it was dropped, as the process is exiting without destroying the group")
		case ctx.Err() != nil:
			return backends.Faultf(backends.ErrClosed, nil, "it was dropped, as the wait for it was given up: %v", context.Cause(ctx))
		}
		if t, s := g.oldestStall(); t != nil && waited >= closeGrace {
			inquirer.ask(t, s)
			g.announce(fmt.Sprintf("%s is waiting for %s", s.name, s.who))
		} else {
			g.announce("a callback or a receive has not finished")
		}
		alive()
		select {
		case <-d.progress:
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

// unfinished reports whether there are operations or callbacks to finish, not counting receives on the host.
func (g *Group) unfinished() (onHost, onDevice bool) {
	for _, d := range g.deviceGroups() {
		d.mu.Lock()
		onDevice = onDevice || d.pending > 0
		d.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.pending > len(g.waits) || len(g.queue.turns) > 0, onDevice
}

// holdAll keeps receives from being matched, unless one of them has been: that one is to be finished first.
func holdAll(waits []*task) bool {
	var held []func()
	for _, t := range waits {
		resume, known := t.hold()
		if !known {
			continue // the backend cannot tell, and Close must not wait for a message that may never come
		}
		if resume == nil {
			t.Watch() // so that its timeout runs
			for _, resume := range held {
				resume()
			}
			return false
		}
		held = append(held, resume)
	}
	return true
}

func (g *Group) oldestStall() (oldest *task, s stall) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for t := range g.departure.stalled {
		if oldest == nil || t.issued < oldest.issued {
			oldest = t
		}
	}
	return oldest, g.departure.stalled[oldest]
}

// announce logs, once, why a departure takes long. Only Close calls it.
func (g *Group) announce(why string) {
	g.mu.Lock()
	due := !g.departure.announced && time.Since(g.departure.began) >= quietWait
	g.departure.announced = g.departure.announced || due
	g.mu.Unlock()
	if due {
		slog.Warn(fmt.Sprintf("lccl: group %s, rank %d cannot leave yet: %s", g.name, g.rank, why))
	}
}

// flush waits until the other ranks have what finished operations sent them.
func (g *Group) flush(ctx context.Context, alive func()) error {
	flusher, ok := g.comm.(backends.Flusher)
	if !ok {
		return nil
	}
	flush, deadline := flusher.Flush(), time.Now().Add(g.Timeout())
	for {
		alive()
		if done, err := flush.Advance(slice); done {
			return err
		}
		late, who := flush.Awaited()
		switch {
		case ctx.Err() != nil:
			return backends.Faultf(backends.ErrClosed, late, "data for %s may be lost, as the wait was given up", who)
		case time.Now().After(deadline):
			return backends.Faultf(backends.ErrTimeout, late, "data for %s had not arrived after %v", who, g.Timeout())
		}
		g.announce("data are still on their way to " + who)
	}
}

// drain waits until no operation is pending.
func (g *Group) drain() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.draining = true; g.pending > 0; {
		g.changed.Wait()
	}
}

// unseenFailure returns what Close has to report, given how the flush has ended.
func (g *Group) unseenFailure(flushErr error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	count, err := g.unseen.first()
	switch {
	case g.unseen.told:
	case count == 1:
		return fmt.Errorf("%w (nothing had waited for this operation)", err)
	case count > 1:
		return fmt.Errorf("%w (nothing had waited for this operation, or for %d more that failed)", err, count-1)
	case flushErr != nil:
		return g.opError("destroy", 0, flushErr)
	}
	return nil
}
