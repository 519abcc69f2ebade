package processgroup

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
	"lccl/store"
)

func launchedBySlurm(job, rank int) Options {
	return Options{Timeout: hang, Getenv: settings(map[string]string{
		"SLURM_JOB_ID": strconv.Itoa(job), "RANK": strconv.Itoa(rank), "WORLD_SIZE": "2",
	})}
}

func TestJobsThatShareAStoreKeepTheirOwnRanks(t *testing.T) {
	url := "file://" + filepath.Join(t.TempDir(), "store")
	together(6, func(i int) {
		job := 1 + i/2
		g, err := FromEnv(t.Context(), url, launchedBySlurm(job, i%2))
		if assert.NoError(t, err) {
			sum := []int64{int64(job)}
			assert.NoError(t, g.Do(t.Context(), AllReduce(Slice(sum), Sum)))
			assert.EqualValues(t, 2*job, sum[0])
			assert.NoError(t, g.Close())
		}
	})
}

func TestRanksOfDifferentJobsAreToldWhyTheyDidNotMeet(t *testing.T) {
	url := "file://" + filepath.Join(t.TempDir(), "store")
	together(2, func(rank int) {
		options := launchedBySlurm(17+rank, rank)
		options.Timeout = 4 * brief
		_, err := FromEnv(t.Context(), url, options)
		assertFault(t, err, backends.ErrTimeout, 1-rank)
		assert.ErrorContains(t, err, `this rank's job is SLURM_JOB_ID="`+strconv.Itoa(17+rank)+`"`)
	})
}

// A countingStore has only set, get, add and wait, and counts the calls.
type countingStore struct {
	store.Store // nil, so that any other call panics
	inner       store.Store
	calls       *atomic.Int32
}

func (c countingStore) trip() store.Store {
	c.calls.Add(1)
	return c.inner
}

func (c countingStore) Set(ctx context.Context, key string, value []byte) error {
	if strings.Contains(key, "/excuse/") { // only a hand-over that has taken seconds writes one
		return c.inner.Set(ctx, key, value)
	}
	return c.trip().Set(ctx, key, value)
}

func (c countingStore) Get(ctx context.Context, key string) ([]byte, error) {
	return c.trip().Get(ctx, key)
}

func (c countingStore) Wait(ctx context.Context, keys ...string) error {
	return c.trip().Wait(ctx, keys...)
}

func (c countingStore) Add(ctx context.Context, key string, delta int64) (int64, error) {
	return c.trip().Add(ctx, key, delta)
}

func TestTheFirstGroupTakesAtMostEightRoundTrips(t *testing.T) {
	for _, size := range []int{2, 3, 8, 17, 64} {
		for _, hosts := range []int{1, 4} {
			t.Run(fmt.Sprintf("%d ranks on %d hosts", size, hosts), func(t *testing.T) {
				s, calls := store.NewMemory(), make([]atomic.Int32, size)
				onHosts(t, size, hosts, func(rank int) store.Store { return countingStore{inner: s, calls: &calls[rank]} }).assertUsable(t)
				for rank := range calls {
					assert.LessOrEqual(t, int(calls[rank].Load()), 8, "rank %d", rank)
				}
			})
		}
	}
}
