package bootstrap

import (
	"context"
	"crypto/hmac"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
	"lccl/internal/ranks"
	"lccl/store"
)

// An exchange lets ranks that are not yet connected tell each other things,
// through a store, under keys that belong to this clique alone. Values pass up a
// tree, so each rank makes a fixed number of round trips. Each is signed with the
// clique's secret, so one who can write to the store cannot change it unnoticed.
type exchange struct {
	store      store.Store
	secret     auth.Secret
	rank, size int
	written    []string
}

const (
	fanOut = 8
	// storeGrace bounds the tidying up and the search for absent ranks, which outlast the caller's context.
	storeGrace = 2 * time.Second
	// excuseTime is how long a rank is held up before it says by whom.
	excuseTime = 50 * time.Millisecond
)

// A signed is one rank's value on a topic, in JSON, with a MAC of the topic, the rank and the value.
type signed struct {
	// Version is that of the protocol. It is checked first, as another may sign in another way.
	Version int
	Value   json.RawMessage
	MAC     []byte
}

func (b *exchange) mac(topic string, rank int, value []byte) []byte {
	return b.secret.Derive(keyOf(topic, "value", rank), value)
}

func (b *exchange) sign(topic string, value any) signed {
	encoded, _ := json.Marshal(value) // numbers, strings and addresses cannot fail
	return signed{auth.Version, encoded, b.mac(topic, b.rank, encoded)}
}

// share returns every rank's value on a topic.
func share[T any](ctx context.Context, b *exchange, topic string, mine T) ([]T, error) {
	byRank, err := b.collect(ctx, topic, mine)
	if err != nil && ctx.Err() != nil {
		absent := b.absent(ctx, topic)
		return nil, connecting.GivenUp(ctx, absent, ranks.List(absent))
	} else if err != nil {
		return nil, fmt.Errorf("while connecting: %w", err)
	}
	values := make([]T, b.size)
	for rank := range values {
		switch theirs, ok := byRank[rank]; {
		case !ok:
			return nil, backends.Faultf(backends.ErrMismatch, []int{rank}, "the store has no %s of rank %d", topic, rank)
		case theirs.Version != auth.Version:
			return nil, backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d runs another release of lccl, whose protocol is not this one's (%d): install the same on every host",
				rank, auth.Version)
		case !hmac.Equal(theirs.MAC, b.mac(topic, rank, theirs.Value)):
			return nil, backends.Faultf(backends.ErrPeerLost, []int{rank},
				"rank %d's %s in the store is not signed with this group's secret (is LCCL_SECRET the same there?)", rank, topic)
		case json.Unmarshal(theirs.Value, &values[rank]) != nil:
			return nil, unreadable(topic, rank)
		}
	}
	return values, nil
}

func unreadable(topic string, rank int) error {
	return backends.Faultf(backends.ErrMismatch, []int{rank}, "rank %d's %s in the store is unreadable", rank, topic)
}

// collect checks no signature, so that a bad one reaches every rank, and none waits in vain.
func (b *exchange) collect(ctx context.Context, topic string, mine any) (map[int]signed, error) {
	byRank := map[int]signed{b.rank: b.sign(topic, mine)}
	read := func(rank int) error {
		encoded, err := b.store.Get(ctx, keyOf(topic, "branch", rank))
		if err == nil && json.Unmarshal(encoded, &byRank) != nil {
			err = unreadable(topic, rank)
		}
		return err
	}
	children := b.children(b.rank)
	if len(children) > 0 {
		if err := b.write(ctx, keyOf(topic, "present", b.rank), true); err != nil {
			return nil, err
		}
	}
	for _, child := range children {
		if err := read(child); err != nil {
			return nil, err
		}
	}
	if err := b.write(ctx, keyOf(topic, "branch", b.rank), byRank); err != nil || b.rank == 0 {
		return byRank, err
	}
	return byRank, read(0)
}

func keyOf(topic, kind string, rank int) string { return fmt.Sprintf("%s/%s/%d", topic, kind, rank) }

func (b *exchange) children(rank int) (children []int) {
	for child := rank*fanOut + 1; child <= (rank+1)*fanOut && child < b.size; child++ {
		children = append(children, child)
	}
	return children
}

func (b *exchange) write(ctx context.Context, key string, value any) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	b.written = append(b.written, key)
	return b.store.Set(ctx, key, encoded)
}

// excuse is for a rank that needs another before it comes to a topic. If arrive is
// not called soon, it is the other that counts as absent for as long as this rank is.
func (b *exchange) excuse(ctx context.Context, topic string, awaited int) (arrive func()) {
	posted := make(chan struct{})
	timer := time.AfterFunc(excuseTime, func() {
		defer close(posted)
		_ = b.write(ctx, keyOf(topic, "excuse", b.rank), awaited) // the next write will fail too
	})
	return func() {
		if !timer.Stop() {
			<-posted
		}
	}
}

// atFault returns who keeps rank from a topic: itself, unless it has an excuse.
func (b *exchange) atFault(ctx context.Context, topic string, rank int) int {
	key := keyOf(topic, "excuse", rank)
	if excused, _ := b.store.Check(ctx, key); excused {
		var awaited int
		encoded, _ := b.store.Get(ctx, key)
		if json.Unmarshal(encoded, &awaited) == nil && awaited >= 0 && awaited < b.size {
			return awaited
		}
	}
	return rank
}

// absent returns the ranks that have not come to a topic, as far as the store can say.
func (b *exchange) absent(ctx context.Context, topic string) (absent []int) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeGrace)
	defer cancel()
	for rank := range b.size {
		kind := "present"
		if len(b.children(rank)) == 0 {
			kind = "branch"
		}
		if came, err := b.store.Check(ctx, keyOf(topic, kind, rank)); err != nil {
			break
		} else if !came {
			if late := b.atFault(ctx, topic, rank); late != b.rank && !slices.Contains(absent, late) {
				absent = append(absent, late)
			}
		}
	}
	slices.Sort(absent)
	// If all came, one has stalled since: the last without a branch, as its children have theirs.
	for rank := b.size - 1; absent == nil && rank >= 0; rank-- {
		if done, err := b.store.Check(ctx, keyOf(topic, "branch", rank)); err != nil {
			break
		} else if !done {
			absent = []int{rank}
		}
	}
	return absent
}

// tidy removes this rank's keys, once all ranks are connected. One that stays
// does no harm, and the store's host may have gone by now.
func (b *exchange) tidy(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeGrace)
	defer cancel()
	for _, key := range b.written {
		if _, err := b.store.Delete(ctx, key); err != nil {
			return
		}
	}
}
