package processgroup

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
	"lccl/work"
)

// An instruction of a random program issues a sum, or else adds a callback to an earlier instruction's future.
// All sums have one shape, so that only their values can show that ranks have paired the wrong ones.
type instruction struct {
	id       int
	follows  int           // for a callback: an earlier instruction of the same body
	callback []instruction // nil for a sum
	wait     bool
	twice    bool // the sum's tensor is listed twice
}

func randomBody(random *rand.Rand, ids *int, length, depth int) (body []instruction) {
	for i := range length {
		*ids++
		next := instruction{id: *ids, wait: random.IntN(5) == 0, twice: random.IntN(4) == 0}
		if i > 0 && depth > 0 && random.IntN(5) < 2 {
			next.follows, next.callback = random.IntN(i), randomBody(random, ids, 1+random.IntN(3), depth-1)
		}
		body = append(body, next)
	}
	return body
}

// sumsInOrder is the oracle: a callback's sums come where it was added.
func sumsInOrder(body []instruction) (ids []int) {
	for _, next := range body {
		if next.callback == nil {
			ids = append(ids, next.id)
		}
		ids = append(ids, sumsInOrder(next.callback)...)
	}
	return ids
}

// A run is one rank's run of a program, with delays of its own.
type run struct {
	t        *testing.T
	group    *Group
	seed     uint64
	elements int
	tensors  sync.Map
	works    sync.Map
}

func (r *run) execute(body []instruction) {
	var futures []*work.Future[Result]
	for _, next := range body {
		random := rand.New(rand.NewPCG(r.seed, uint64(next.id*100+r.group.Rank())))
		time.Sleep(time.Duration(random.IntN(3)/2*random.IntN(400)) * time.Microsecond)
		var future *work.Future[Result]
		if next.callback != nil {
			future = work.Then(futures[next.follows], func(result Result) (Result, error) {
				r.execute(next.callback)
				return result, nil
			})
		} else {
			data := filled(r.elements, int64(next.id)<<(16*r.group.Rank()))
			tensors := []Buffer{Slice(data), zeros(r.elements)}
			if next.twice {
				tensors[1] = tensors[0]
			}
			w := start(r.t, r.group, AllReduceCoalesced(tensors, tensors, Sum))
			r.tensors.Store(next.id, data)
			r.works.Store(next.id, w)
			future = w.Future()
		}
		if futures = append(futures, future); next.wait {
			_, err := future.Get(r.t.Context())
			assert.NoError(r.t, err, "seed %d", r.seed)
		}
	}
}

func TestRandomProgramsMatchTheOracle(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		for seed := range uint64(25) {
			random, ids := rand.New(rand.NewPCG(seed, 0)), 0
			program, elements := randomBody(random, &ids, 16, 2), []int{1, 1, 300, 5000}[random.IntN(4)]
			newWorld(3).each(func(g *Group) {
				r := &run{t: t, group: g, seed: seed, elements: elements}
				r.execute(program)
				assert.NoError(t, g.Close(), "seed %d", seed) // which finishes what is left
				for position, id := range sumsInOrder(program) {
					data, _ := r.tensors.Load(id)
					assert.Equal(t, filled(elements, int64(id|id<<16|id<<32)), data, "seed %d, sum %d", seed, id)
					w, _ := r.works.Load(id)
					result, _ := w.(*Work).Result()
					assert.EqualValues(t, position+1, result.Seq, "seed %d, sum %d", seed, id)
				}
			})
		}
	})
}

func TestCallbacksThatHaveNoPlaceNeverSwapSilently(t *testing.T) {
	for _, kind := range []string{"message", "other group"} {
		for _, swapped := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, " ", swapped), func(t *testing.T) {
				w, other := newWorld(t, 2), meet(t, store.NewMemory(), 2, Options{Name: "other"})
				own, called := [][]int64{{1}, {1}}, [][]int64{{100}, {100}}
				first, returned := make([]*Work, 2), make(chan struct{}, 1)
				var works []*Work
				for rank, g := range w {
					if kind == "message" {
						first[rank] = start(t, g, []Request{Recv(zeros(1), 1, 0), Send(zeros(1), 0, 0)}[rank])
					} else {
						first[rank] = start(t, other[rank], Barrier())
					}
				}
				issue := func(g *Group, data []int64) {
					if w, err := g.Start(AllReduce(Slice(data), Sum)); err == nil {
						works = append(works, w)
					}
				}
				for rank, g := range w {
					late := swapped && rank == 1 // as if its callback had lost the race
					if late {
						issue(g, own[rank])
					}
					first[rank].Future().OnDone(func(Result, error) {
						issue(g, called[rank])
						returned <- struct{}{}
					})
					if <-returned; !late {
						issue(g, own[rank])
					}
				}
				require.GreaterOrEqual(t, len(works), 3)
				for _, w := range works {
					if err := w.Synchronize(); swapped {
						assert.ErrorIs(t, err, backends.ErrMismatch)
						assert.ErrorContains(t, err, "from a callback")
					} else {
						assert.NoError(t, err)
					}
				}
				want := map[bool][]int64{false: {2, 2, 200, 200}, true: {1, 1, 100, 100}}[swapped]
				assert.Equal(t, want, slices.Concat(own[0], own[1], called[0], called[1]))
			})
		}
	}
}

func TestRanksThatNameDifferentMembersAreAMismatch(t *testing.T) {
	s := store.NewMemory()
	together(3, func(rank int) {
		names := [][]int{nil, {0, 1, 2}, {0, 1, 3}}[rank]
		_, err := New(t.Context(), s, rank, 3, Options{GlobalRanks: names, Timeout: hang})
		assertFault(t, err, backends.ErrMismatch, 1, 2)
	})
}
