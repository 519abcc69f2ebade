package clique

import (
	"context"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

func localKey(t *testing.T, size int) Key {
	var members []Member
	for id := range size {
		members = append(members, Member{id, Self()})
	}
	t.Cleanup(func() { require.Empty(t, process().meetings) })
	return mustKey(t, t.Name(), members...)
}

func TestJoinKeepsRunsAndRoundsApart(t *testing.T) {
	key, ctx := localKey(t, 3), within(t, hang)
	all(t, 6, func(i int) (any, error) {
		run, rank := i/3, i%3
		for round := range 200 {
			base := 10 * (2*round + run)
			values, err := Join(ctx, key, RunID(run), rank, base+rank)
			if err != nil {
				return nil, err
			}
			assert.Equal(t, []int{base, base + 1, base + 2}, values)
		}
		return nil, nil
	})
}

func TestJoinTypes(t *testing.T) {
	key, ctx := localKey(t, 2), within(t, hang)
	brought := []error{nil, io.EOF}
	for _, values := range all(t, 2, func(rank int) ([]error, error) { return Join(ctx, key, 0, rank, brought[rank]) }) {
		assert.Equal(t, brought, values)
	}

	other := inBackground(func() ([]string, error) { return Join(ctx, key, 0, 1, "one") })
	_, err := Join(ctx, key, 0, 0, 0)
	requireFault(t, err, backends.ErrMismatch, 1)
	assert.ErrorContains(t, err, "rank 1 brought string, rank 0 brought int")
	requireFault(t, errorOf(other()), backends.ErrMismatch, 0)
}

func TestJoinDeadlineNamesTheAbsent(t *testing.T) {
	key := localKey(t, 4)
	patient := inBackground(func() ([]int, error) { return Join(within(t, hang), key, 0, 2, 0) })
	process().awaitCalls(t, 1)
	requireFault(t, errorOf(Join(within(t, brief), key, 0, 0, 0)), backends.ErrTimeout, 1, 3)
	requireFault(t, errorOf(patient()), backends.ErrTimeout, 1, 3)
	all(t, 4, func(rank int) ([]int, error) { return Join(within(t, hang), key, 0, rank, 0) })
}

func TestJoinCancelled(t *testing.T) {
	for size := 2; size <= 3; size++ { // the rank that gives up is the last, or is not
		key := localKey(t, size)
		patient := inBackground(func() ([]int, error) { return Join(within(t, hang), key, 0, 0, 0) })
		process().awaitCalls(t, 1)
		ctx, cancel := context.WithCancelCause(t.Context())
		reason := errors.New("shutting down")
		cancel(reason)
		_, err := Join(ctx, key, 0, 1, 0)
		assert.ErrorIs(t, err, context.Canceled)
		assert.ErrorIs(t, err, reason)
		requireFault(t, errorOf(patient()), backends.ErrAborted, 1)
	}
}

func TestJoinRefusesBadCalls(t *testing.T) {
	key, ctx := localKey(t, 2), within(t, hang)
	assert.ErrorIs(t, errorOf(Join(ctx, key, 0, 2, 0)), backends.ErrInvalid)
	assert.ErrorIs(t, errorOf(Join(ctx, Key{}, 0, 0, 0)), backends.ErrInvalid)
	mixed := mustKey(t, "", Member{0, Self()}, Member{1, ^Self()})
	assert.ErrorIs(t, errorOf(Join(ctx, mixed, 0, 0, 0)), backends.ErrUnsupported)

	first := inBackground(func() ([]int, error) { return Join(ctx, key, 0, 0, 5) })
	process().awaitCalls(t, 1)
	assert.ErrorContains(t, errorOf(Join(ctx, key, 0, 0, 6)), "came twice")
	values, err := Join(ctx, key, 0, 1, 7)
	require.NoError(t, errors.Join(err, errorOf(first())))
	assert.Equal(t, []int{5, 7}, values)
}
