package clique

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"lccl/backends"
	"lccl/internal/ranks"
)

// A RunID tells apart concurrent users of one clique. The local ranks that work
// together give the same one. It means nothing outside its process.
type RunID uint64

// Join waits until every rank of the clique has brought a value for run, and
// returns the values in rank order. All ranks must be local and give the same T.
//
// A rank whose ctx ends fails those that are waiting with it, and on a deadline
// the error names the ranks that did not come. To a rank that comes later, it is
// one that has not come.
func Join[T any](ctx context.Context, key Key, run RunID, rank int, value T) ([]T, error) {
	g := process()
	local, err := g.localRanks(key, rank)
	if err != nil {
		return nil, err
	}
	if len(local) < key.size() {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "clique %v has ranks in other processes", key)
	}
	ctx, end := g.begin(ctx, &call{cacheKey: cacheKey{key: key}})
	defer end()
	// A pointer keeps the type of a nil interface.
	m, _, err := g.gather(ctx, meetingKey{key: key, run: run}, local, rank, &value)
	if err != nil {
		return nil, err
	}
	values := make([]T, len(local))
	for other := range values {
		brought, ok := m.values[other].(*T)
		if !ok {
			return nil, backends.Faultf(backends.ErrMismatch, []int{other}, "rank %d brought %v, rank %d brought %v",
				other, reflect.TypeOf(m.values[other]).Elem(), rank, reflect.TypeFor[T]())
		}
		values[other] = *brought
	}
	return values, nil
}

// localRanks returns key's local ranks, having checked that rank is one of them.
func (g *registry) localRanks(key Key, rank int) ([]int, error) {
	if rank < 0 || rank >= key.size() {
		return nil, invalidf("rank %d is outside clique %v", rank, key)
	}
	if key.member(rank).Incarnation != g.self {
		return nil, invalidf("rank %d of clique %v lives in another process", rank, key)
	}
	return key.ranksWhere(func(i backends.Incarnation) bool { return i == g.self }), nil
}

type meetingKey struct {
	key       Key
	run       RunID
	acquiring bool
}

// A meeting gathers one value from each local rank. It leaves the registry as it
// ends, so the same key can be used again at once, and does not change afterwards.
type meeting struct {
	values  map[int]any
	ended   chan struct{}
	failure error // what to tell those who were waiting when a rank gave up
}

// gather waits until all local ranks have brought a value. For exactly one of them, last is true.
func (g *registry) gather(ctx context.Context, id meetingKey, local []int, rank int, value any) (
	m *meeting, last bool, err error,
) {
	g.mu.Lock()
	defer g.mu.Unlock()
	m = g.meetings[id]
	if m == nil {
		m = &meeting{values: make(map[int]any, len(local)), ended: make(chan struct{})}
		g.meetings[id] = m
	}
	if _, taken := m.values[rank]; taken {
		return nil, false, invalidf("rank %d of clique %v came twice to run %d", rank, id.key, id.run)
	}
	m.values[rank] = value
	if last = len(m.values) == len(local); !last {
		g.mu.Unlock()
		select {
		case <-m.ended:
		case <-ctx.Done():
		}
		g.mu.Lock()
		if g.meetings[id] != m {
			return m, false, m.failure
		}
	}
	delete(g.meetings, id)
	defer close(m.ended)
	switch {
	case last && ctx.Err() == nil:
		return m, true, nil
	case ownCause(ctx) != nil:
		m.failure = gaveUp(ctx, rank)
		return nil, false, ownCause(ctx)
	case last:
		m.failure = backends.Faultf(backends.ErrTimeout, []int{rank}, "rank %d came too late to clique %v", rank, id.key)
	default:
		absent := slices.DeleteFunc(slices.Clone(local), func(r int) bool { return m.values[r] != nil })
		m.failure = backends.Faultf(backends.ErrTimeout, absent, "%s did not come to clique %v", ranks.List(absent), id.key)
	}
	return nil, false, m.failure
}

// ownCause returns what a rank is told when its ctx was cancelled or
// interrupted, and nil if ctx is alive or has merely run out of time.
func ownCause(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	switch i, interrupted := errors.AsType[interruption](cause); {
	case !errors.Is(err, context.Canceled):
		return nil
	case interrupted:
		return i.error
	case errors.Is(cause, err):
		return cause
	default:
		return fmt.Errorf("%w: %w", err, cause)
	}
}

// gaveUp returns what the other local ranks are told when rank has an [ownCause].
func gaveUp(ctx context.Context, rank int) error {
	if i, interrupted := errors.AsType[interruption](context.Cause(ctx)); interrupted {
		return i.error
	}
	return backends.Faultf(backends.ErrAborted, []int{rank}, "rank %d gave up: %v", rank, context.Cause(ctx))
}
