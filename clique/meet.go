package clique

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/store"
)

// Meet brings together the ranks of a new clique, which share only a store. It
// returns each rank's incarnation, and a new id from rank 0's backend. One who can
// only read the store does not learn the id.
//
// Keys that earlier meetings left in the store, however they ended, do not
// confuse it; meetings that run at the same time need different prefixes. If two
// callers claim one rank, the later takes the place of the earlier, which fails.
// Ranks that give names for the members, such as their ranks in a larger job, must give
// the same: two groups that share a prefix by mistake then get a mismatch, and are not mixed up.
// On ctx's deadline the error is a [backends.Fault] that names the ranks that did
// not come. Finding them can take up to two seconds more.
func Meet(ctx context.Context, s store.Store, c backends.Collectives, rank, size int, names ...int) (
	[]backends.Incarnation, backends.UniqueID, error,
) {
	return meet(ctx, s, c, Self(), rank, size, names...)
}

// The protocol. Nothing that is found in the store is known to be fresh, except
// through a nonce that one has made oneself.
//
//  1. Rank 0 opens a round: it puts a new nonce under leaderKey. Every other key
//     starts with that nonce, so rank 0 reads nothing old.
//  2. Each other rank reads leaderKey, which may be stale, and claims its seat in
//     that round with a nonce of its own. The seats are gathered up a tree.
//  3. Rank 0 deletes leaderKey, then publishes the verdict: all seats, and the sealed id.
//     A rank accepts it only if its own nonce is there, so it accepts nothing old.
//
// While it waits, a rank watches leaderKey and moves to any new round, but first
// takes a last look for a verdict: rank 0 may be at its next meeting already.
//
// A rank that finds its seat taken, or another size, cannot tell a live round
// from a stale one. So it leaves an objection, which only a live rank 0 answers:
// with a new round for a seat, and with the objection as the verdict for a size.
const leaderKey = "meet/leader"

const (
	// Watching is for when something is amiss, so it starts late and slows down.
	firstPause = 5 * time.Millisecond
	maxPause   = 200 * time.Millisecond
	// grace bounds the tidying up and the search for absent ranks, which outlast the caller's context.
	grace = 2 * time.Second
)

// errNewRound ends one round of a meeting, but not the meeting.
var errNewRound = errors.New("new round")

// An attendee is one call of Meet.
type attendee struct {
	store      store.Store
	rank, size int
	seat       seat

	// round is the one that the attendee is in, or empty.
	round round
	// beats is rank 0's pulse as it was when the attendee joined the round.
	beats int64
	// doubt says why the attendee could claim no seat, if what it saw may have been live.
	doubt string
}

func meet(
	ctx context.Context, s store.Store, c backends.Collectives, self backends.Incarnation, rank, size int, names ...int,
) ([]backends.Incarnation, backends.UniqueID, error) {
	switch {
	case size < 1 || size > maxRanks:
		return nil, nil, invalidf("a clique has 1 to %d ranks, not %d", maxRanks, size)
	case rank < 0 || rank >= size:
		return nil, nil, invalidf("rank %d is outside a clique of %d", rank, size)
	case s == nil || c == nil:
		return nil, nil, invalidf("a meeting needs a store and a backend")
	}
	a := &attendee{store: s, rank: rank, size: size, seat: seat{nonce: randomNonZero(), incarnation: self}}
	if len(names) > 0 {
		a.seat.names = digest.Of(0, names...) | 1
	}
	var roster note
	var id backends.UniqueID
	var err error
	if rank == 0 {
		roster, id, err = a.lead(ctx, c)
	} else {
		roster, id, err = a.follow(ctx)
	}

	after, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if err != nil {
		return nil, nil, a.fail(after, err, expired(ctx))
	}
	if size > 1 {
		a.tidy(after)
	}
	if err := compareNames(roster.seats, rank, names); err != nil {
		return nil, nil, err
	}
	incarnations := make([]backends.Incarnation, size)
	for i, s := range roster.seats {
		incarnations[i] = s.incarnation
	}
	return incarnations, id, nil
}

// compareNames returns a mismatch if two seats have different names for the members. Names are rank's own.
func compareNames(seats []seat, rank int, names []int) error {
	witness := rank
	if len(names) == 0 {
		witness = max(slices.IndexFunc(seats, func(s seat) bool { return s.names != 0 }), 0)
	}
	other := slices.IndexFunc(seats, func(s seat) bool { return s.names != 0 && s.names != seats[witness].names })
	if other < 0 {
		return nil
	}
	const shown = 16
	detail := fmt.Sprintf("rank %d and rank %d name different members for the group", witness, other)
	if len(names) > 0 && len(names) <= shown {
		detail += fmt.Sprintf(", rank %d naming %v", rank, names)
	}
	return backends.Faultf(backends.ErrMismatch, []int{min(witness, other), max(witness, other)},
		"%s: every rank must make the same groups in the same order", detail)
}

// lead is rank 0's side of the meeting.
func (a *attendee) lead(ctx context.Context, c backends.Collectives) (note, backends.UniqueID, error) {
	id, err := c.NewUniqueID()
	switch {
	case err != nil:
		return note{}, nil, fmt.Errorf("creating a clique id: %w", err)
	case len(id) > maxIDBytes:
		return note{}, nil, invalidf("the backend's id has %d bytes, and at most %d fit", len(id), maxIDBytes)
	case a.size == 1:
		return note{seats: []seat{a.seat}}, id, nil
	}
	for {
		roster, err := a.leadRound(ctx)
		if errors.Is(err, errNewRound) {
			a.remove(ctx, a.round.objection(), a.round.pulse())
			a.seat.nonce = randomNonZero()
			continue
		}
		if err == nil {
			roster.sealedID, err = seal(id, roster.seats)
		}
		if err != nil {
			return note{}, nil, err
		}
		return roster, id, a.publish(ctx, roster)
	}
}

func (a *attendee) leadRound(ctx context.Context) (note, error) {
	a.round = roundOf(a.seat.nonce)
	if err := a.store.Set(ctx, leaderKey, a.ownNote()); err != nil {
		return note{}, err
	}
	roster, err := whileWatching(ctx, a.collect, func(ctx context.Context) error {
		if _, err := a.store.Add(ctx, a.round.pulse(), 1); err != nil {
			return err
		}
		// This also restores the key, should a departing predecessor have deleted it.
		leader, _, err := a.store.CompareAndSet(ctx, leaderKey, nil, a.ownNote())
		if err != nil {
			return err
		}
		if !bytes.Equal(leader, a.ownNote()) {
			return a.displaced()
		}
		return a.hearObjection(ctx)
	})
	if err == nil {
		err = a.hearObjection(ctx)
	}
	var refused refusal
	if errors.As(err, &refused) {
		// The mismatch matters more than a failure to tell the others.
		_ = a.publish(ctx, refused.objection)
		err = sizeMismatch(a.size, refused.objection)
	}
	return roster, err
}

// A refusal carries an objection to the size out of the watching goroutine.
type refusal struct{ objection note }

func (refusal) Error() string { return "refused" }

func (a *attendee) hearObjection(ctx context.Context) error {
	if raised, err := a.store.Check(ctx, a.round.objection()); err != nil || !raised {
		return err
	}
	objection, err := a.read(ctx, a.round.objection())
	switch {
	case err != nil:
		return err
	case objection.size != a.size:
		return refusal{objection}
	}
	return errNewRound
}

// publish ends the round. As leaderKey goes first, a rank that meets again at
// once waits for the next round instead of straying into this one.
func (a *attendee) publish(ctx context.Context, verdict note) error {
	a.remove(ctx, leaderKey)
	return a.store.Set(ctx, a.round.verdict(), verdict.encode())
}

func (a *attendee) ownNote() []byte {
	return note{rank: a.rank, size: a.size, seats: []seat{a.seat}}.encode()
}

func (a *attendee) displaced() error {
	return backends.Faultf(backends.ErrMismatch, []int{a.rank}, "another process claims rank %d too", a.rank)
}

func sizeMismatch(leaderSize int, objection note) error {
	return backends.Faultf(backends.ErrMismatch, []int{0, objection.rank},
		"rank 0 has a world size of %d, rank %d has %d", leaderSize, objection.rank, objection.size)
}
