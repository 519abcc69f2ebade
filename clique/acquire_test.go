package clique

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

func TestAcquireCreatesOnceAndCaches(t *testing.T) {
	a, b := newHost(t), newHost(t)
	j := job{a, b, a, a}
	key := j.key(t, "", 3, 1, 0, 2)
	requests := j.requests(key)
	first := all(t, 4, func(rank int) (*Lock, error) {
		requests[rank].Config.MaxChannels = 3
		return j.acquire(within(t, hang), requests[rank])
	})
	requireWorks(t, first)
	release(first)

	second := released(t, all(t, 4, func(rank int) (*Lock, error) {
		r := requests[rank]
		r.ID = func(context.Context) (backends.UniqueID, error) { return nil, errors.New("no id is needed") }
		return j.acquire(within(t, hang), r)
	}))
	requireWorks(t, second)
	for rank := range first {
		assert.Same(t, first[rank].Communicator(), second[rank].Communicator())
	}
	assert.EqualValues(t, 1, a.backend.creations.Load())
	assert.EqualValues(t, 3, a.backend.channels.Load())

	requireWorks(t, j.hold(t, j.key(t, "another", 3, 1, 0, 2)))
	assert.EqualValues(t, 2, a.backend.creations.Load())
	assert.EqualValues(t, 1, a.backend.hooks.Load())
}

func TestAnotherRunWaitsForEveryHolder(t *testing.T) {
	h := newHost(t)
	j := job{h, h}
	key := j.key(t, "", 0, 1)
	held := j.hold(t, key)
	attempt := func(ctx context.Context) ([]*Lock, []error) {
		return together(2, func(rank int) (*Lock, error) {
			return h.acquire(ctx, Request{Collectives: h.backend, Key: key, Rank: rank, Run: 1})
		})
	}
	held[0].Release()
	held[0].Release()
	_, errs := attempt(within(t, brief))
	for _, err := range errs {
		requireFault(t, err, backends.ErrTimeout, 1)
	}

	next := inBackground(func() ([]*Lock, error) {
		locks, errs := attempt(within(t, hang))
		return locks, errors.Join(errs...)
	})
	h.awaitCalls(t, 2)
	held[1].Release()
	locks, err := next()
	require.NoError(t, err)
	requireWorks(t, released(t, locks))
	assert.EqualValues(t, 1, h.backend.creations.Load())
}

func TestConcurrentRunsTakeTurns(t *testing.T) {
	const runs, size, rounds = 4, 3, 50
	h := newHost(t)
	key, ctx := job{h, h, h}.key(t, "", 0, 1, 2), within(t, hang)
	var uses [size]int // the race detector checks that the lock guards these
	all(t, runs*size, func(i int) (any, error) {
		run, rank := i/size, i%size
		for range rounds {
			l, err := h.acquire(ctx, Request{Collectives: h.backend, Key: key, Rank: rank, Run: RunID(run)})
			if err != nil {
				return nil, err
			}
			uses[rank]++
			err = gatherIDs(l)
			l.Release()
			if err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
	assert.Equal(t, [size]int{runs * rounds, runs * rounds, runs * rounds}, uses)
}

func TestAFailedCliqueIsNotHandedOutAgain(t *testing.T) {
	h := newHost(t)
	j := job{h, h}
	key := j.key(t, "", 0, 1)
	cause := backends.Faultf(backends.ErrAborted, nil, "on purpose")
	locks := j.hold(t, key)
	release(locks)
	locks[1].Communicator().Abort(cause) // while it is in the cache

	locks = j.hold(t, key)
	requireWorks(t, locks)
	locks[1].Communicator().Abort(cause) // while it is held
	release(locks)
	assert.Empty(t, h.open)
	requireWorks(t, j.hold(t, key))
}

func TestCloseSparesOtherHolders(t *testing.T) {
	h := newHost(t)
	j := job{h, h, h}
	key := j.key(t, "", 0, 1, 2)
	locks := j.hold(t, key)
	locks[0].Release()
	require.NoError(t, locks[0].Close(), "the hold had ended")
	require.NoError(t, locks[0].Communicator().Err())

	require.NoError(t, locks[1].Close())
	assert.ErrorIs(t, locks[1].Communicator().Err(), backends.ErrClosed)
	assert.ErrorIs(t, locks[0].Communicator().Err(), backends.ErrClosed, "nobody can use it again")
	assert.NoError(t, locks[2].Communicator().Err())
	assert.ErrorIs(t, gatherIDs(locks[2]), backends.ErrPeerLost)
	requireWorks(t, j.hold(t, key))
}

func TestChurnLeavesNothing(t *testing.T) {
	h := newHost(t)
	j := job{h, h}
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(open)
	}
	var before int
	for round := range 300 {
		for _, l := range j.hold(t, j.key(t, fmt.Sprint(round), 0, 1)) {
			require.NoError(t, l.Close())
		}
		if round == 0 {
			before = descriptors()
		}
	}
	assert.Equal(t, 1, h.entries(), "only the backend is remembered")
	assert.LessOrEqual(t, descriptors(), before)
}

func TestDestroy(t *testing.T) {
	h := newHost(t)
	j := job{h, h}
	cached, held := j.hold(t, j.key(t, "cached", 0, 1)), j.hold(t, j.key(t, "held", 0, 1))
	release(cached)
	request := j.requests(j.key(t, "waiting", 0, 1))[0]
	waiting := inBackground(func() (*Lock, error) { return h.acquire(within(t, hang), request) })
	h.awaitCalls(t, 1)

	h.backend.Destroy()
	assert.ErrorIs(t, errorOf(waiting()), backends.ErrClosed)
	assert.ErrorIs(t, cached[0].Communicator().Err(), backends.ErrClosed)
	assert.ErrorIs(t, gatherIDs(held[0]), backends.ErrClosed)
	release(held)
	assert.ErrorIs(t, errorOf(h.acquire(within(t, hang), request)), backends.ErrClosed)
	assert.Zero(t, h.entries())
}

func TestAcquireDeadlineNamesTheAbsent(t *testing.T) {
	a, b := newHost(t), newHost(t)
	j := job{a, b, a}
	key := j.key(t, "", 0, 1, 2)
	requireFault(t, errorOf(a.acquire(within(t, brief), j.requests(key)[0])), backends.ErrTimeout, 2)

	// One rank's deadline ends the creation for both, whichever of them does the work.
	for _, limits := range [][2]time.Duration{{hang, brief}, {brief, hang}} {
		requests := j.requests(key)
		first := inBackground(func() (*Lock, error) { return a.acquire(within(t, limits[0]), requests[0]) })
		a.awaitCalls(t, 1)
		requireFault(t, errorOf(a.acquire(within(t, limits[1]), requests[2])), backends.ErrTimeout, 1)
		requireFault(t, errorOf(first()), backends.ErrTimeout, 1)
	}
	requireWorks(t, j.hold(t, key))
}

func TestEitherParticipantEndsACreation(t *testing.T) {
	a, b := newHost(t), newHost(t)
	j := job{a, a, b}
	for quitter := range 2 { // rank 1 comes last, and so does the work
		requests := j.requests(j.key(t, "", 0, 1, 2))
		var cancels [2]context.CancelFunc
		var results [2]func() (*Lock, error)
		for rank := range 2 {
			var ctx context.Context
			ctx, cancels[rank] = context.WithCancel(within(t, hang))
			results[rank] = inBackground(func() (*Lock, error) { return a.acquire(ctx, requests[rank]) })
			a.awaitCalls(t, rank+1)
		}
		cancels[quitter]()
		assert.ErrorIs(t, errorOf(results[quitter]()), context.Canceled)
		requireFault(t, errorOf(results[1-quitter]()), backends.ErrAborted, quitter)
		assert.Empty(t, a.open)
	}
}

func TestAFailingIDFunctionFailsEveryParticipant(t *testing.T) {
	h := newHost(t)
	j := job{h, h}
	key, failure := j.key(t, "", 0, 1), errors.New("no id today")
	for _, want := range []error{failure, backends.ErrAborted} {
		_, errs := together(2, func(rank int) (_ *Lock, err error) {
			defer func() {
				if thrown := recover(); thrown != nil {
					err = thrown.(error)
				}
			}()
			r := Request{Collectives: h.backend, Key: key, Rank: rank}
			r.ID = func(context.Context) (backends.UniqueID, error) {
				if errors.Is(want, failure) {
					return nil, failure
				}
				panic(want)
			}
			return h.acquire(within(t, hang), r)
		})
		for _, err := range errs {
			assert.ErrorIs(t, err, want)
		}
	}
	requireWorks(t, j.hold(t, key))
}

type incomparable struct {
	backends.Collectives
	_ []int
}

func TestBadRequests(t *testing.T) {
	a, b := newHost(t), newHost(t)
	j := job{a, b, a}
	key := j.key(t, "", 0, 1)
	for words, r := range map[string]Request{
		"outside clique":     {Collectives: a.backend},
		"rank 2 is outside":  {Collectives: a.backend, Key: key, Rank: 2},
		"another process":    {Collectives: a.backend, Key: key, Rank: 1},
		"needs an ID":        {Collectives: a.backend, Key: key},
		"<nil>":              {Key: key},
		"must be comparable": {Collectives: incomparable{}, Key: key},
	} {
		_, err := a.acquire(within(t, hang), r)
		assert.ErrorIs(t, err, backends.ErrInvalid)
		assert.ErrorContains(t, err, words)
	}

	requests := j.requests(j.key(t, "", 0, 2))
	requests[1].Collectives = newHost(t).backend
	_, errs := together(2, func(rank int) (*Lock, error) { return a.acquire(within(t, hang), requests[rank]) })
	for _, err := range errs {
		requireFault(t, err, backends.ErrMismatch, 0, 1)
	}
}
