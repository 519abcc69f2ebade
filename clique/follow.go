package clique

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"lccl/backends"
)

// follow is the other ranks' side of the meeting.
func (a *attendee) follow(ctx context.Context) (verdict note, id backends.UniqueID, err error) {
	own, err := kem.GenerateKey()
	if err != nil {
		return note{}, nil, err
	}
	copy(a.seat.publicKey[:], own.PublicKey().Bytes())
	if verdict, err = a.awaitVerdict(ctx); err != nil {
		return note{}, nil, err
	}
	if id, err = unseal(verdict, a.rank, own); err != nil {
		return note{}, nil, unreadable(a.round.verdict(), err)
	}
	return verdict, id, nil
}

func (a *attendee) awaitVerdict(ctx context.Context) (note, error) {
	for {
		a.round, a.doubt = "", ""
		leader, err := a.store.Get(ctx, leaderKey)
		if err != nil {
			return note{}, err
		}
		if roster, err := a.followRound(ctx, leader); !errors.Is(err, errNewRound) {
			return roster, err
		}
	}
}

func (a *attendee) followRound(ctx context.Context, leader []byte) (note, error) {
	watch := func(ctx context.Context) error {
		current, err := a.store.Get(ctx, leaderKey)
		if err == nil && !bytes.Equal(current, leader) {
			return errNewRound
		}
		return err
	}
	opening, seated, err := a.enter(ctx, leader)
	if err != nil {
		return note{}, err
	}
	verdict, err := whileWatching(ctx, func(ctx context.Context) (note, error) {
		if a.round == "" {
			<-ctx.Done()
			return note{}, ctx.Err()
		}
		if seated {
			if err := a.report(ctx); err != nil {
				return note{}, err
			}
		}
		return a.read(ctx, a.round.verdict())
	}, watch)
	if errors.Is(err, errNewRound) && a.round != "" {
		verdict, err = a.leave(ctx)
	}
	switch {
	case err != nil:
		return note{}, err
	case verdict.rank != 0:
		return note{}, sizeMismatch(opening.size, verdict)
	case verdict.size != a.size:
		return note{}, sizeMismatch(verdict.size, note{rank: a.rank, size: a.size})
	case len(verdict.seats) != a.size:
		return note{}, unreadable(a.round.verdict(), errors.New("seats are missing"))
	case verdict.seats[a.rank] != a.seat:
		return note{}, a.displaced()
	}
	return verdict, nil
}

// enter joins the round that leader opens, unless it is unreadable or over. If
// the attendee is not seated, it has objected.
func (a *attendee) enter(ctx context.Context, leader []byte) (opening note, seated bool, err error) {
	opening, err = decodeNote(leader)
	if err == nil && len(opening.seats) != 1 {
		err = errors.New("it names no leader")
	}
	if err != nil {
		a.doubt = fmt.Sprintf(" (or runs another release of lccl: %q is unreadable, as %v)", leaderKey, err)
		return note{}, false, nil
	}
	round := roundOf(opening.seats[0].nonce)
	if over, err := a.store.Check(ctx, round.verdict()); err != nil || over {
		return note{}, false, err
	}
	if a.beats, err = a.store.Add(ctx, round.pulse(), 0); err != nil {
		return note{}, false, err
	}
	a.round = round
	if opening.size == a.size {
		claim, _, err := a.store.CompareAndSet(ctx, round.claim(a.rank), nil, a.ownNote())
		if err != nil || bytes.Equal(claim, a.ownNote()) {
			return opening, true, err
		}
		if err := a.store.Set(ctx, round.claim(a.rank), a.ownNote()); err != nil {
			return note{}, false, err
		}
	} else {
		a.doubt = fmt.Sprintf(" (or has size %d, not %d)", opening.size, a.size)
	}
	return opening, false, a.store.Set(ctx, round.objection(), a.ownNote())
}

// leave takes a last look at a round that another has replaced. It returns the
// verdict if there is one, and errNewRound if the attendee is to move on.
func (a *attendee) leave(ctx context.Context) (note, error) {
	switch over, err := a.store.Check(ctx, a.round.verdict()); {
	case err != nil:
		return note{}, err
	case over:
		return a.read(ctx, a.round.verdict())
	}
	if a.doubt == "" {
		claim, _, err := a.store.CompareAndSet(ctx, a.round.claim(a.rank), a.ownNote(), a.ownNote())
		if err != nil {
			return note{}, err
		}
		if !bytes.Equal(claim, a.ownNote()) {
			return note{}, a.displaced()
		}
	}
	a.remove(ctx, append(a.ownKeys(), a.round.objection(), a.round.pulse())...)
	return note{}, errNewRound
}
