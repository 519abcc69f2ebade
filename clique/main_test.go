package clique

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/internal/subprocess"
)

const (
	// hang is how long anything may take before it counts as never ending.
	hang = 30 * time.Second
	// brief is a deadline that is meant to pass, but not before the ranks that do come have met.
	brief = 300 * time.Millisecond
)

func TestMain(m *testing.M) {
	subprocess.Main(subprocess.Mains{"ranks": runProcess})
	goleak.VerifyTestMain(m)
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// together runs f(0) to f(n-1) at once.
func together[T any](n int, f func(i int) (T, error)) ([]T, []error) {
	results, errs := make([]T, n), make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { results[i], errs[i] = f(i) })
	}
	wg.Wait()
	return results, errs
}

func all[T any](t *testing.T, n int, f func(i int) (T, error)) []T {
	t.Helper()
	results, errs := together(n, f)
	require.NoError(t, errors.Join(errs...))
	return results
}

// inBackground starts f, and returns a function that waits for its result.
func inBackground[T any](f func() (T, error)) func() (T, error) {
	wait := sync.OnceValues(f)
	go wait() //nolint:errcheck // the caller collects it
	return wait
}

func errorOf[T any](_ T, err error) error { return err }

func requireFault(t *testing.T, err, class error, ranks ...int) {
	t.Helper()
	require.ErrorIs(t, err, class)
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, ranks, fault.Ranks, "%v", err)
	for _, rank := range ranks {
		require.Regexp(t, fmt.Sprintf(`rank %d\b`, rank), err.Error())
	}
}

// A counter is the real engine, and a count of what was asked of it.
type counter struct {
	backends.Collectives
	creations, splits, hooks atomic.Int32
	channels                 atomic.Int32 // the cap in the last creation
}

func (c *counter) NewCommunicators(ctx context.Context, clique backends.Clique, ranks []backends.LocalRank) (
	[]backends.Communicator, error,
) {
	c.creations.Add(1)
	c.channels.Store(int32(ranks[0].Config.MaxChannels))
	return c.Collectives.NewCommunicators(ctx, clique, ranks)
}

func (c *counter) SplitCommunicators(ctx context.Context, splits []backends.Split) ([]backends.Communicator, error) {
	c.splits.Add(1)
	return c.Collectives.SplitCommunicators(ctx, splits)
}

func (c *counter) OnDestroy(f func()) {
	c.hooks.Add(1)
	c.Collectives.OnDestroy(f)
}

// A host stands for one life of a process.
type host struct {
	*registry
	backend *counter
}

func newHost(t *testing.T) *host {
	h := &host{newRegistry(backends.Incarnation(rand.Uint64() | 1)), &counter{Collectives: lccl.New()}}
	t.Cleanup(func() {
		h.backend.Destroy()
		require.Zero(t, h.entries(), "something was left in the registry")
	})
	return h
}

func (h *host) entries() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.cache) + len(h.open) + len(h.meetings) + len(h.calls) + len(h.hooked)
}

// awaitCalls waits until n calls are under way.
func (g *registry) awaitCalls(t *testing.T, n int) {
	require.Eventually(t, func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		return len(g.calls) == n
	}, hang, time.Millisecond)
	time.Sleep(10 * time.Millisecond)
}

// A job has the host of each member.
type job []*host

func (j job) key(t *testing.T, tag string, ids ...int) Key {
	var members []Member
	for _, id := range ids {
		members = append(members, Member{id, j[id].self})
	}
	key, err := NewKey(tag, members...)
	require.NoError(t, err)
	return key
}

// requests returns each rank's request, with an id for one creation.
func (j job) requests(key Key) []Request {
	id := sync.OnceValues(j[key.member(0).ID].backend.NewUniqueID)
	var requests []Request
	for rank, m := range key.Members() {
		requests = append(requests, Request{
			Collectives: j[m.ID].backend, Key: key, Rank: rank,
			ID: func(context.Context) (backends.UniqueID, error) { return id() },
		})
	}
	return requests
}

func (j job) acquire(ctx context.Context, r Request) (*Lock, error) {
	return j[r.Key.member(r.Rank).ID].acquire(ctx, r)
}

// hold acquires key on all of its ranks, and lets go at the end of the test at the latest.
func (j job) hold(t *testing.T, key Key) []*Lock {
	t.Helper()
	requests := j.requests(key)
	return released(t, all(t, key.size(), func(rank int) (*Lock, error) {
		return j.acquire(within(t, hang), requests[rank])
	}))
}

func released(t *testing.T, locks []*Lock) []*Lock {
	t.Cleanup(func() { release(locks) })
	return locks
}

func release(locks []*Lock) {
	for _, l := range locks {
		if l != nil {
			l.Release()
		}
	}
}

// sequences numbers the collectives of each communicator, across holds.
var sequences sync.Map

// gatherIDs all-gathers the members' ids, and checks them against the key.
func gatherIDs(l *Lock) error {
	comm, members := l.Communicator(), l.Key().Members()
	seq, _ := sequences.LoadOrStore(comm, new(atomic.Uint64))
	ids := make([]int64, comm.Size())
	e, err := comm.Start(&backends.Op{
		Kind: backends.AllGather, DType: backends.Int64, Seq: seq.(*atomic.Uint64).Add(1),
		In: backends.Slice([]int64{int64(members[l.rank].ID)}), Out: backends.Slice(ids),
	})
	if err != nil {
		return err
	}
	for done, start := false, time.Now(); !done; {
		if done, err = e.Advance(time.Second); err != nil {
			return err
		}
		if !done && time.Since(start) > hang {
			_, awaited := e.Awaited()
			comm.Abort(backends.Faultf(backends.ErrTimeout, nil, "waiting for %s", awaited))
		}
	}
	for rank, m := range members {
		if len(ids) != len(members) || ids[rank] != int64(m.ID) {
			return fmt.Errorf("%w: clique %v connects %v", backends.ErrMismatch, l.Key(), ids)
		}
	}
	return nil
}

func requireWorks(t *testing.T, locks []*Lock) {
	t.Helper()
	all(t, len(locks), func(rank int) (any, error) { return nil, gatherIDs(locks[rank]) })
}
