package queue

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/clock"
	"lccl/internal/queue/control"
)

const (
	// CloseGrace is how long Close lets a receive wait for its message, and how long Exit lets any operation go on.
	CloseGrace = 500 * time.Millisecond
	// deviceGrace is how long Exit lets a GPU finish what it has been given. The
	// program may have waited for those operations in the order of a stream alone.
	deviceGrace = 5 * time.Second
	// quietWait is how long a rank that is leaving waits before it says for whom.
	quietWait = 3 * time.Second
)

var errDestroyed = backends.Faultf(backends.ErrClosed, nil, "this rank has destroyed the group")

// A departure is the state of a group that this rank is leaving. The queue's mu guards it.
type departure struct {
	began time.Time
	// progress gets a token when something has ended that Close may be waiting for.
	progress chan struct{}
	// stalled has what each unfinished operation, here or on a GPU, last waited for.
	stalled map[*Task]stall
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
	seq    uint64
	issued clock.Tick
}

// An awaitedMessage is what tells which other end a send, a receive or a wait for a signal needs.
type awaitedMessage struct {
	kind      backends.Kind
	peer, tag int
}

// Hasten gives Depart, even one that has begun, the patience of a process that is ending.
func (q *Queue) Hasten() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.departure.hurried = cmp.Or(q.departure.hurried, time.Now())
}

// Depart finishes what was issued, here and on the GPUs, unless ctx ends. It then waits until the other ranks have this
// one's data, and stops the queue. It is called once, and calls alive about once a [Slice]. An error is the wait's.
func (q *Queue) Depart(ctx context.Context, alive func()) error {
	q.mu.Lock()
	q.departure.began, q.departure.progress = time.Now(), make(chan struct{}, 1)
	q.departure.stalled = map[*Task]stall{}
	q.leaving.Store(true)
	q.order.call() // for its watchdog, should a callback be stuck
	q.mu.Unlock()

	stopAnswering := control.Answer(q.comm, CloseGrace, q.mayYetMeet)
	cause := q.finishWork(ctx, alive)
	stopAnswering()
	defer q.Stop(cause)
	return q.flush(ctx, alive)
}

// finishWork waits for the operations that Close is to finish. It returns the cause with which the rest are to end.
func (q *Queue) finishWork(ctx context.Context, alive func()) error {
	ticker := time.NewTicker(Slice)
	defer ticker.Stop()
	inquirer := control.Inquirer{Comm: q.comm}
	defer inquirer.Stop()
	for {
		onHost, onDevice := q.unfinished()
		q.mu.Lock()
		d, waits := q.departure, slices.Collect(maps.Keys(q.waits))
		q.mu.Unlock()
		waited, hurried := time.Since(d.began), time.Since(d.hurried)
		switch isExit := !d.hurried.IsZero(); {
		case !onHost && !onDevice && (len(waits) == 0 || (isExit || waited >= CloseGrace) && holdAll(waits)):
			return errDestroyed
		case isExit && hurried >= CloseGrace && (!onDevice || hurried >= deviceGrace):
			return backends.Faultf(backends.ErrClosed, nil, "it was dropped, as the process is exiting without destroying the group")
		case ctx.Err() != nil:
			return backends.Faultf(backends.ErrClosed, nil, "it was dropped, as the wait for it was given up: %v", context.Cause(ctx))
		}
		if t, s := q.oldestStall(); t != nil && waited >= CloseGrace {
			inquire(&inquirer, t, s)
			q.announce(fmt.Sprintf("%s is waiting for %s", s.name, s.who))
		} else {
			q.announce("a callback or a receive has not finished")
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
func (q *Queue) unfinished() (onHost, onDevice bool) {
	q.mu.Lock()
	devices := q.devices
	q.mu.Unlock()
	for _, d := range devices {
		d.mu.Lock()
		onDevice = onDevice || d.pending > 0
		d.mu.Unlock()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.pending > len(q.waits) || len(q.order.turns) > 0, onDevice
}

// holdAll keeps receives from being matched, unless one of them has been: that one is to be finished first.
func holdAll(waits []*Task) bool {
	var held []func()
	for _, t := range waits {
		resume, known := t.hold()
		if !known {
			continue // the backend cannot tell, and Close must not wait for a message that may never come
		}
		if resume == nil {
			t.waiting.watch() // so that its timeout runs
			t.hurry()
			for _, resume := range held {
				resume()
			}
			return false
		}
		held = append(held, resume)
	}
	return true
}

func (q *Queue) oldestStall() (oldest *Task, s stall) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for t, other := range q.departure.stalled {
		if oldest == nil || other.issued < s.issued {
			oldest, s = t, other
		}
	}
	return oldest, s
}

// inquire fails the group if a rank that t waits for says that it will never do its part.
func inquire(inquirer *control.Inquirer, t *Task, s stall) {
	peer, about := s.peer, control.Inquiry{Kind: s.kind, Which: int64(s.tag)}
	if s.kind.IsCollective() && len(s.ranks) > 0 {
		peer, about.Which = s.ranks[0], int64(s.seq)
	} else if s.kind != backends.Send {
		return
	}
	inquirer.Ask(peer, about, func() {
		// The peer also says that of a receive that it has just finished, so the send gets one more step.
		t.advancing.Lock()
		defer t.advancing.Unlock()
		t.hopeless = backends.Faultf(backends.ErrPeerLost, []int{peer},
			"rank %d is destroying the group too, and has not issued its side of this %s", peer, s.name)
	})
}

// mayYetMeet reports whether this rank, which is leaving, has or may still issue the other side of peer's operation.
func (q *Queue) mayYetMeet(peer int, about control.Inquiry) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if slices.ContainsFunc(q.order.turns, turn.isPlace) { // a callback may issue anything
		return true
	}
	if about.Kind != backends.Send {
		return q.issued >= uint64(about.Which)
	}
	for _, w := range q.waits {
		if w.kind == backends.Recv && int64(w.tag) == about.Which && (w.peer == peer || w.peer == backends.AnySource) {
			return true
		}
	}
	return false
}

// announce logs, once, why a departure takes long. Only Close calls it.
func (q *Queue) announce(why string) {
	q.mu.Lock()
	due := !q.departure.announced && time.Since(q.departure.began) >= quietWait
	q.departure.announced = q.departure.announced || due
	q.mu.Unlock()
	if due {
		slog.Warn(fmt.Sprintf("lccl: group %s, rank %d cannot leave yet: %s", q.config.Name, q.rank, why))
	}
}

// flush waits until the other ranks have what finished operations sent them.
func (q *Queue) flush(ctx context.Context, alive func()) error {
	flusher, ok := q.comm.(backends.Flusher)
	if !ok {
		return nil
	}
	flush, deadline := flusher.Flush(), time.Now().Add(q.timeout())
	for {
		alive()
		if done, err := flush.Advance(Slice); done {
			return err
		}
		late, who := flush.Awaited()
		switch {
		case ctx.Err() != nil:
			return backends.Faultf(backends.ErrClosed, late, "data for %s may be lost, as the wait was given up", who)
		case time.Now().After(deadline):
			return backends.Faultf(backends.ErrTimeout, late, "data for %s had not arrived after %v", who, q.timeout())
		}
		q.announce("data are still on their way to " + who)
	}
}

// Stop fails the queue, unless it has failed, and waits until nothing uses its communicator.
func (q *Queue) Stop(cause error) {
	_ = q.Fail(cause)
	q.drain()
	q.unregister()
}
