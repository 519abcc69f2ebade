package clique

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
)

func TestAbortFailsExactlyTheCliquesOfTheDead(t *testing.T) {
	a, b, dead := newHost(t), newHost(t), newHost(t)
	j := job{a, b, dead, dead, a}
	held, cached := j.hold(t, j.key(t, "", 0, 1, 2)), j.hold(t, j.key(t, "", 3, 0, 2))
	spared, evicted := j.hold(t, j.key(t, "", 0, 1)), j.hold(t, j.key(t, "", 0, 3, 4))
	release(cached)
	require.NoError(t, evicted[2].Close())
	blocked := inBackground(func() (any, error) { return nil, gatherIDs(held[0]) })

	a.abort(dead.self, 12345)
	requireFault(t, errorOf(blocked()), backends.ErrPeerLost, 2)
	requireFault(t, gatherIDs(held[1]), backends.ErrPeerLost, 2)
	requireFault(t, cached[1].Communicator().Err(), backends.ErrPeerLost, 0, 2)
	requireFault(t, evicted[0].Communicator().Err(), backends.ErrPeerLost, 1)
	requireWorks(t, spared)
	assert.Len(t, a.cache, 1)

	stale := j.requests(j.key(t, "new", 4, 3))[0]
	requireFault(t, errorOf(a.acquire(within(t, hang), stale)), backends.ErrPeerLost, 1)
	j[3] = newHost(t)
	requireWorks(t, j.hold(t, j.key(t, "new", 4, 3)))
}

func TestAbortReachesEveryStageOfAcquiring(t *testing.T) {
	a, dead := newHost(t), newHost(t)
	j := job{a, a, dead}
	busy, parent := j.key(t, "busy", 0, 2), j.hold(t, j.key(t, "parent", 2, 0, 1))
	j.hold(t, busy)
	acquiring := func(key Key) func() (*Lock, error) {
		r := j.requests(key)[0]
		r.Run = 1
		return inBackground(func() (*Lock, error) { return a.acquire(within(t, hang), r) })
	}
	splitting := func(rank int, child Key) func() (*Lock, error) {
		return inBackground(func() (*Lock, error) { return splitOff(within(t, hang), parent[rank], child) })
	}
	meeting, locking, creating := acquiring(j.key(t, "", 0, 1, 2)), acquiring(busy), acquiring(j.key(t, "", 0, 2))
	inSplit, beforeSplit := splitting(1, j.key(t, "", 0)), splitting(2, j.key(t, "", 0, 1))
	a.awaitCalls(t, 5)

	a.abort(dead.self)
	requireFault(t, errorOf(meeting()), backends.ErrPeerLost, 2)
	requireFault(t, errorOf(locking()), backends.ErrPeerLost, 1)
	requireFault(t, errorOf(creating()), backends.ErrPeerLost, 1)
	requireFault(t, errorOf(inSplit()), backends.ErrPeerLost, 0)
	requireFault(t, errorOf(beforeSplit()), backends.ErrPeerLost, 0)
	requireFault(t, parent[0].Communicator().Err(), backends.ErrPeerLost, 0)
}

func TestAProcessOutlivesItsOwnAbort(t *testing.T) {
	h := newHost(t)
	j := job{h}
	before := j.hold(t, j.key(t, "", 0))
	h.abort(h.self)
	requireFault(t, gatherIDs(before[0]), backends.ErrPeerLost, 0)
	requireWorks(t, j.hold(t, j.key(t, "", 0)))
}

// A scene is what all ranks do in one round of the random test.
type scene struct {
	job job
	// keys are in the order of acquisition. Those in children are split from parent.
	keys     []Key
	parent   Key
	children []Key
	requests map[Key][]Request
	closing  map[Key]bool
	// victim dies, if there is one, when the ranks have taken so many steps.
	victim *host
	fuse   atomic.Int32
	kill   func()
}

func newScene(t *testing.T, rng *rand.Rand, j job, round int, known [][]int) *scene {
	s := &scene{job: j, requests: map[Key][]Request{}, closing: map[Key]bool{}}
	if rng.IntN(4) == 0 {
		s.victim = j[rng.IntN(len(j))]
		s.fuse.Store(1 + rng.Int32N(16))
	}
	add := func(tag string, ids []int) Key {
		key := j.key(t, tag, ids...)
		if !slices.Contains(s.keys, key) {
			s.keys, s.requests[key], s.closing[key] = append(s.keys, key), j.requests(key), rng.IntN(4) == 0
		}
		return key
	}
	// Drawing from a few known lists of members makes the cache matter.
	known[rng.IntN(len(known))] = rng.Perm(len(j))[:1+rng.IntN(len(j))]
	var lists [][]int
	for range 1 + rng.IntN(3) {
		lists = append(lists, known[rng.IntN(len(known))])
		add("", lists[len(lists)-1])
	}
	if ids := slices.Clone(lists[0]); len(ids) > 1 && rng.IntN(2) == 0 {
		s.parent = s.keys[0]
		// A death may leave a child in some caches and not others, so that one is never used again.
		tag := ""
		if s.has(s.parent, s.victim) {
			tag = fmt.Sprint(round)
		}
		rng.Shuffle(len(ids), func(a, b int) { ids[a], ids[b] = ids[b], ids[a] })
		for child := range slices.Chunk(ids, 1+rng.IntN(len(ids)-1)) {
			if rng.IntN(5) > 0 {
				s.children = append(s.children, add(tag, child))
				known[rng.IntN(len(known))] = child
			}
		}
	}
	slices.SortFunc(s.keys, Key.Compare)
	return s
}

func (s *scene) has(key Key, h *host) bool {
	return h != nil && slices.ContainsFunc(key.Members(), func(m Member) bool { return m.Incarnation == h.self })
}

// judge accepts a failure only of what the victim had a part in, and never a hang or wrong data.
func (s *scene) judge(key Key, id int, err error) error {
	doomed := s.has(key, s.victim) || slices.Contains(s.children, key) && s.has(s.parent, s.victim)
	if err == nil || doomed && !errors.Is(err, backends.ErrTimeout) && !errors.Is(err, backends.ErrMismatch) {
		return nil
	}
	return fmt.Errorf("member %d in %v: %w", id, key, err)
}

// play is one member's part: acquire all its cliques, use them, let go.
func (s *scene) play(ctx context.Context, id int) (err error) {
	var locks []*Lock
	note := func(key Key, l *Lock, failure error) {
		if s.fuse.Add(-1) == 0 {
			s.kill()
		}
		if err = errors.Join(err, s.judge(key, id, failure)); l != nil {
			locks = append(locks, l)
		}
	}
	for _, key := range s.keys {
		rank := slices.Index(key.Members(), Member{id, s.job[id].self})
		if rank < 0 || slices.Contains(s.children, key) {
			continue
		}
		l, failure := s.job.acquire(ctx, s.requests[key][rank])
		note(key, l, failure)
		if key == s.parent && l != nil {
			child, failure := splitOff(ctx, l, s.children...)
			note(key, child, failure)
		}
	}
	slices.SortFunc(locks, func(a, b *Lock) int { return a.Key().Compare(b.Key()) })
	for _, l := range locks {
		note(l.Key(), nil, gatherIDs(l))
	}
	for _, l := range locks {
		if s.closing[l.Key()] || l.Key().tag != "" {
			err = errors.Join(err, l.Close())
		}
		l.Release()
	}
	return err
}

func TestRandomRoundsOfAcquireSplitAndAbort(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	const seed, rounds = 1, 1000
	rng := rand.New(rand.NewPCG(seed, 0))
	hosts := []*host{newHost(t), newHost(t), newHost(t), newHost(t), newHost(t)}
	placement := []int{0, 0, 0, 1, 1, 2, 3, 4}
	known := slices.Repeat([][]int{{0, 1, 2, 3, 4, 5, 6, 7}}, 6)
	for round := range rounds {
		var j job
		for _, i := range placement {
			j = append(j, hosts[i])
		}
		s := newScene(t, rng, j, round, known)
		ctx, cancel := context.WithTimeout(t.Context(), hang)
		life, die := context.WithCancel(ctx)
		var news sync.WaitGroup
		s.kill = sync.OnceFunc(func() {
			die()
			for _, h := range hosts {
				news.Go(func() { h.abort(s.victim.self) })
			}
		})
		_, errs := together(len(j), func(id int) (any, error) {
			if j[id] == s.victim {
				return nil, s.play(life, id)
			}
			return nil, s.play(ctx, id)
		})
		if s.victim != nil {
			s.kill()
			news.Wait()
			s.victim.backend.Destroy()
			hosts[slices.Index(hosts, s.victim)] = newHost(t)
		}
		die()
		cancel()
		require.NoError(t, errors.Join(errs...), "seed %d, round %d", seed, round)
	}
	for _, h := range hosts {
		h.backend.Destroy()
	}
}
