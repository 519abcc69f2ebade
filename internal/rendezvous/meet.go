package rendezvous

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/store"
)

const maxRanks = 1 << 20

// A Caller is one rank that comes to a meeting.
type Caller struct {
	Rank, Size  int
	Incarnation backends.Incarnation
	// Members, if set, has the caller's names for the ranks. Callers that give different ones are a mismatch.
	Members []int
	// ID is the clique's, if all its ranks have it already. Otherwise rank 0 calls NewID.
	ID    backends.UniqueID
	NewID func() (backends.UniqueID, error)
}

// A Backend can connect a rank in the same meeting that gives it the clique's id.
type Backend interface {
	Meet(ctx context.Context, c Caller, config backends.Config) (backends.Communicator, backends.Clique, error)
}

// An Exchange is what a backend adds to a meeting: two values for each rank, as JSON, which are not secret.
// Each attempt calls Hello, and then perhaps Reply. Either may be nil.
type Exchange[H, R any] struct {
	// Passphrase is signed with, beside the clique's id.
	Passphrase string
	Hello      func() H
	// Reply is given every rank's hello, of which some may prove to be stale or forged.
	Reply func(ctx context.Context, clique backends.Clique, hellos []H, waiting Waiting) R
}

// Waiting says that, until done is called, this rank needs another before it can reply. A timeout then names that one.
type Waiting func(rank int) (done func())

// Meet returns the clique and every rank's reply, once all have come to s. If two callers claim one
// rank, the later takes the place of the earlier, which fails. On ctx's deadline the error is a
// [backends.Fault] that names the ranks that did not come. Finding them can take two seconds more.
func Meet[H, R any](ctx context.Context, s store.Store, c Caller, x Exchange[H, R]) (clique backends.Clique, replies []R, err error) {
	switch {
	case c.Size < 1 || c.Size > maxRanks:
		return clique, nil, backends.Faultf(backends.ErrInvalid, nil, "a clique has 1 to %d ranks, not %d", maxRanks, c.Size)
	case c.Rank < 0 || c.Rank >= c.Size:
		return clique, nil, backends.Faultf(backends.ErrInvalid, nil, "rank %d is outside a clique of %d", c.Rank, c.Size)
	case s == nil:
		return clique, nil, backends.Faultf(backends.ErrInvalid, nil, "there is no store")
	case c.Size == 1: // it has no one to wait for, even if s is down
		own := store.NewMemory()
		defer own.Close()
		s = own
	}
	a := &attempt{store: s, rank: c.Rank, size: c.Size}
	if c.ID != nil { // cliques that have their ids may share a store
		a.prefix = fmt.Sprintf("%.12x/", sha256.Sum256(c.ID))
	}
	err = a.run(ctx, func() (err error) {
		var first message
		if first, clique, err = x.greet(ctx, a, c); err == nil {
			replies, err = x.confirm(ctx, a, c, first, clique)
		}
		return err
	})
	switch {
	case err == nil || errors.As(err, new(*backends.Fault)):
		return clique, replies, err
	case !expired(ctx):
		return clique, nil, fmt.Errorf("meeting the other ranks: %w", err)
	}
	err = a.timeout(ctx)
	if view, ok := s.(store.Meeting); ok { // the others may be waiting under another job's name
		err = view.Explain(err)
	}
	return clique, nil, err
}

// Name holds a meeting that connects nothing, and returns 32 hexadecimal digits that all its ranks get, and no others.
func Name(ctx context.Context, s store.Store, rank, size int) (string, error) {
	newID := func() (backends.UniqueID, error) { return []byte(rand.Text()), nil }
	met, _, err := Meet(ctx, s, Caller{Rank: rank, Size: size, NewID: newID}, Exchange[any, any]{})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%.16x", sha256.Sum256(met.ID)), nil
}

// greet is the first round.
func (x Exchange[H, R]) greet(ctx context.Context, a *attempt, c Caller) (first message, clique backends.Clique, err error) {
	key, err := kem.GenerateKey()
	if err != nil {
		return first, clique, err
	}
	var hello H
	if x.Hello != nil {
		hello = x.Hello()
	}
	own := entry{PublicKey: key.PublicKey().Bytes(), Incarnation: c.Incarnation}
	if own.Value, err = json.Marshal(hello); err != nil {
		return first, clique, err
	}
	if len(c.Members) > 0 {
		own.Members = digest.Of(0, c.Members...) | 1
	}
	var addID func(*message) error
	if clique.ID = c.ID; c.ID == nil {
		addID = func(m *message) (err error) {
			if clique.ID, err = c.NewID(); err != nil {
				return fmt.Errorf("creating a clique id: %w", err)
			}
			m.SealedID, err = seal(clique.ID, *m)
			return err
		}
	}
	first, err = a.gather(ctx, func(ctx context.Context) error {
		if agreed, err := a.agreeOnSize(ctx); err != nil || !agreed {
			return err
		}
		return a.report(ctx, own, addID)
	})
	switch {
	case err != nil:
		return first, clique, err
	case !bytes.Equal(first.Entries[c.Rank].PublicKey, own.PublicKey):
		return first, clique, errClosed
	case !reflect.DeepEqual(first.Entries[c.Rank], own): // all would otherwise sign what none has said
		return first, clique, backends.Faultf(backends.ErrMismatch, []int{c.Rank}, "what rank %d wrote to the store was altered", c.Rank)
	case c.ID == nil && c.Rank != 0:
		if clique.ID, err = unseal(first, c.Rank, key); err != nil {
			return first, clique, backends.Faultf(backends.ErrMismatch, nil, "the clique's id in the store is unreadable: %v", err)
		}
	}
	for rank := range c.Size {
		clique.Incarnations = append(clique.Incarnations, first.Entries[rank].Incarnation)
	}
	return first, clique, nil
}

// confirm is the second round. It is held even if the first shows a mismatch, which may be with a rank that has died.
func (x Exchange[H, R]) confirm(ctx context.Context, a *attempt, c Caller, first message, clique backends.Clique) ([]R, error) {
	hellos, mismatch := valuesOf[H](first)
	if mismatch == nil {
		mismatch = c.compareMembers(first)
	}
	key := mac([]byte(x.Passphrase), fmt.Appendf(nil, "rendezvous %x %x", clique.ID, sha256.Sum256(first.encode())))
	sign := func(rank int, value []byte) []byte { return mac(key, fmt.Appendf(nil, "%d %s", rank, value)) }
	a.round = 1
	second, err := a.gather(ctx, func(ctx context.Context) error {
		var reply R
		if x.Reply != nil && mismatch == nil {
			reply = x.Reply(ctx, clique, hellos, func(rank int) func() { return a.excuse(ctx, rank) })
		}
		value, err := json.Marshal(reply)
		if err != nil {
			return err
		}
		return a.report(ctx, entry{Value: value, MAC: sign(c.Rank, value)}, nil)
	})
	if err != nil {
		return nil, err
	}
	for rank := range c.Size {
		if e := second.Entries[rank]; !hmac.Equal(e.MAC, sign(rank, e.Value)) {
			return nil, backends.Faultf(backends.ErrPeerLost, []int{rank},
				"what the store has from rank %d is not signed with this group's secret (is LCCL_SECRET the same there?)", rank)
		}
	}
	if mismatch != nil {
		return nil, mismatch
	}
	return valuesOf[R](second)
}

func mac(key, data []byte) []byte {
	h := hmac.New(sha256.New, key)
	h.Write(data)
	return h.Sum(nil)
}

// compareMembers returns a mismatch if two ranks have different names for the members.
func (c Caller) compareMembers(first message) error {
	witness := c.Rank
	for rank := range c.Size {
		switch theirs, known := first.Entries[rank].Members, first.Entries[witness].Members; {
		case known == 0:
			witness = rank
		case theirs != 0 && theirs != known:
			detail := fmt.Sprintf("rank %d and rank %d name different members for the group", witness, rank)
			if n := len(c.Members); n > 0 && n <= 16 {
				detail += fmt.Sprintf(", rank %d naming %v", c.Rank, c.Members)
			}
			return backends.Faultf(backends.ErrMismatch, slices.Sorted(slices.Values([]int{witness, rank})),
				"%s: every rank must make the same groups in the same order", detail)
		}
	}
	return nil
}
