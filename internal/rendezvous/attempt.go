package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"lccl/backends"
	"lccl/store"
)

// An attempt is one rank's view of the attempt that it is in.
type attempt struct {
	store      store.Store
	prefix     string
	rank, size int
	number     int64
	round      int // 0 or 1
	// patience is how long this rank leaves a result alone while it has yet to contribute. Most stores
	// are polled, one call at a time, so reading it would hold up the contribution by a round trip or more.
	patience time.Duration
	// doubt is what this rank has seen that would explain a timeout, unless it was left by an earlier job.
	doubt string
}

// errClosed ends an attempt, but not the meeting.
var errClosed = errors.New("the attempt is closed")

// latestKey has the number of the latest attempt, so that a rank need not go through all before it.
func (a *attempt) latestKey() string { return a.prefix + "meet/latest" }

func (a *attempt) key(kind string, n int) string {
	return fmt.Sprintf("%smeet/%d/%s/%d", a.prefix, a.number, kind, n)
}
func (a *attempt) seatKey(rank int) string    { return a.key("seat", rank) }
func (a *attempt) resultKey(round int) string { return a.key("result", round) }

func (a *attempt) reportKey(rank int) string {
	if a.position(rank) == 0 {
		return a.resultKey(a.round)
	}
	return a.key("report"+strconv.Itoa(a.round), rank)
}

// sizeKey is where rank 0 gives its size. The first is where earlier releases look for
// rank 0, so that their ranks and ours can say why they do not meet.
func (a *attempt) sizeKey() string {
	if a.number == 0 {
		return a.prefix + "meet/leader"
	}
	return a.key("size", 0)
}

// position maps a rank to its place in this round's tree, and back.
func (a *attempt) position(rank int) int {
	if a.round == 0 {
		return rank
	}
	return a.size - 1 - rank
}

func (a *attempt) children(rank int) (children []int) {
	first := 2*a.position(rank) + 1
	for p := first; p < min(first+2, a.size); p++ {
		children = append(children, a.position(p))
	}
	return children
}

// run calls try in each attempt in which this rank gets its seat, until one is not closed.
func (a *attempt) run(ctx context.Context, try func() error) error {
	for seated, unreadable := false, false; ; {
		began := time.Now()
		claims, err := a.store.Add(ctx, a.seatKey(a.rank), 1)
		a.round, a.patience = 0, min(10*time.Millisecond+5*time.Since(began), time.Second)
		if deadline, limited := ctx.Deadline(); limited {
			a.patience = min(a.patience, time.Until(deadline)/8)
		}
		switch {
		case err != nil:
			return err
		case claims == 1:
			seated, err = true, try()
			if errors.Is(err, errUnreadable) {
				if unreadable {
					return backends.Faultf(backends.ErrMismatch, nil, "%v: install the same on every host", err)
				}
				unreadable, a.doubt = true, err.Error() // an earlier job may have left it
			} else if !errors.Is(err, errClosed) {
				return err
			}
		case seated: // whoever has the seat came after this rank
			return backends.Faultf(backends.ErrMismatch, []int{a.rank}, "another process claims rank %d too", a.rank)
		}
		if err := a.advance(ctx); err != nil {
			return err
		}
	}
}

// advance closes the attempt, and moves to the latest, or else to a new one.
func (a *attempt) advance(ctx context.Context) error {
	for round := range 2 {
		if err := a.interject(ctx, round, message{Size: a.size, Closed: true}); err != nil {
			return err
		}
	}
	latest, err := a.store.Add(ctx, a.latestKey(), 0)
	if a.number = max(a.number+1, latest); err != nil || a.number == latest {
		return err
	}
	return a.store.Set(ctx, a.latestKey(), strconv.AppendInt(nil, a.number, 10))
}

// interject writes a round's result, unless there is one, which a slow rank may have yet to read.
func (a *attempt) interject(ctx context.Context, round int, m message) error {
	if ended, err := Exist(ctx, a.store, a.resultKey(round)); err != nil || ended {
		return err
	}
	return a.store.Set(ctx, a.resultKey(round), m.encode())
}

func (a *attempt) read(ctx context.Context, key string) (message, error) {
	data, err := a.store.Get(ctx, key)
	if err != nil {
		return message{}, err
	}
	return decode(data)
}

// agreeOnSize reports whether this rank has rank 0's size, without which their trees would differ.
func (a *attempt) agreeOnSize(ctx context.Context) (bool, error) {
	if a.rank == 0 {
		return true, a.store.Set(ctx, a.sizeKey(), message{Size: a.size}.encode())
	}
	m, err := a.read(ctx, a.sizeKey())
	if err != nil || m.Size == a.size {
		return true, err
	}
	m.Conflict = &conflict{Rank: a.rank, Size: a.size}
	a.doubt = m.describeConflict()
	return false, a.interject(ctx, 0, m)
}

// report passes the entries of this rank's branch up the tree. The root calls complete, if set, before it publishes.
func (a *attempt) report(ctx context.Context, own entry, complete func(*message) error) error {
	branch := message{Size: a.size, Entries: map[int]entry{a.rank: own}}
	for _, child := range a.children(a.rank) {
		m, err := a.read(ctx, a.reportKey(child))
		if err != nil {
			return err
		}
		maps.Copy(branch.Entries, m.Entries)
	}
	if a.position(a.rank) == 0 && complete != nil {
		if err := complete(&branch); err != nil {
			return err
		}
	}
	return a.store.Set(ctx, a.reportKey(a.rank), branch.encode())
}

// gather runs contribute, and returns the round's result. That ends a contribution which is waiting for a dead rank.
func (a *attempt) gather(ctx context.Context, contribute func(context.Context) error) (result message, err error) {
	during, cancel := context.WithCancelCause(ctx)
	read := sync.OnceFunc(func() {
		defer cancel(nil)
		if result, err = a.read(during, a.resultKey(a.round)); err != nil && during.Err() != nil {
			err = context.Cause(during)
		}
	})
	defer time.AfterFunc(a.patience, read).Stop()
	if failure := contribute(during); failure != nil {
		cancel(failure)
	}
	read()
	switch {
	case err != nil:
		return message{}, err
	case result.Conflict != nil:
		return message{}, a.settle(ctx, result)
	case result.Closed || result.Size != a.size:
		return message{}, errClosed
	}
	return result, nil
}

// settle returns a mismatch if a conflict is among ranks that are alive, and errClosed if it may be an earlier job's.
func (a *attempt) settle(ctx context.Context, m message) (err error) {
	a.doubt = m.describeConflict()
	if a.rank != 0 {
		m, err = a.read(ctx, a.resultKey(1))
	} else if m.Conflict.Absent, err = Missing(ctx, a.store, a.seatKey, 0, max(m.Size, m.Conflict.Size)); err == nil {
		err = a.store.Set(ctx, a.resultKey(1), m.encode())
	}
	switch c := m.Conflict; {
	case err != nil:
		return err
	case c == nil || a.rank >= max(m.Size, c.Size) || slices.Contains(c.Absent, a.rank):
		return errClosed
	}
	return backends.Faultf(backends.ErrMismatch, []int{0, m.Conflict.Rank}, "%s", m.describeConflict())
}

// peek is read, but returns nothing for a key that has no value.
func (a *attempt) peek(ctx context.Context, key string) (message, error) {
	if exists, err := Exist(ctx, a.store, key); err != nil || !exists {
		return message{}, err
	}
	return a.read(ctx, key)
}
