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
	// Otherwise its second tensor goes between these offsets, in half tensors, of memory that all the sums share.
	from, to int
	// triples is set for a callback that begins by changing that output of the sum just before it.
	triples bool
}

// sharedTensors is how many tensors fit into the shared memory.
const sharedTensors = 6

// randomBody makes callbacks that issue nothing if depth is 0.
func randomBody(random *rand.Rand, ids *int, length, depth int) (body []instruction) {
	offset := func() int { return 2*random.IntN(sharedTensors-1) + random.IntN(8)/7 }
	for i := range length {
		*ids++
		next := instruction{id: *ids, wait: random.IntN(8) == 0, twice: random.IntN(8) == 0, from: offset(), to: offset()}
		if i > 0 && random.IntN(5) < 2 {
			next.follows, next.callback = max(random.IntN(i), random.IntN(2)*(i-1)), []instruction{}
			next.triples = next.follows == i-1 && body[i-1].callback == nil && !body[i-1].twice
			if depth > 0 && random.IntN(2) == 0 {
				next.callback = randomBody(random, ids, 1+random.IntN(3), depth-1)
			}
		}
		body = append(body, next)
	}
	return body
}

func newShared(rank, elements int) []int64 {
	shared := make([]int64, sharedTensors*elements)
	for i := range shared {
		shared[i] = int64(i*7 + rank)
	}
	return shared
}

func tensorAt(shared []int64, offset int) []int64 {
	elements := len(shared) / sharedTensors
	return shared[offset*elements/2:][:elements]
}

func triple(tensor []int64) {
	for i := range tensor {
		tensor[i] *= 3
	}
}

// runInOrder is the oracle: one thing after another on each rank's shared memory, and a callback where it was added.
func runInOrder(body []instruction, shared [][]int64) (sums []int) {
	for i, next := range body {
		if next.callback != nil {
			for _, memory := range shared {
				if next.triples {
					triple(tensorAt(memory, body[i-1].to))
				}
			}
			sums = append(sums, runInOrder(next.callback, shared)...)
			continue
		}
		if sums = append(sums, next.id); next.twice {
			continue
		}
		total := make([]int64, len(shared[0])/sharedTensors)
		for _, memory := range shared {
			for j, term := range tensorAt(memory, next.from) {
				total[j] += term
			}
		}
		for _, memory := range shared {
			copy(tensorAt(memory, next.to), total)
		}
	}
	return sums
}

// A run is one rank's run of a program, with delays of its own.
type run struct {
	t        *testing.T
	group    *Group
	seed     uint64
	elements int
	shared   []int64
	tensors  sync.Map
	works    sync.Map
}

func (r *run) execute(body []instruction) {
	var futures []*work.Future[Result]
	for i, next := range body {
		random := rand.New(rand.NewPCG(r.seed, uint64(next.id*100+r.group.Rank())))
		time.Sleep(time.Duration(random.IntN(3)/2*random.IntN(400)) * time.Microsecond)
		var future *work.Future[Result]
		if next.callback != nil {
			future = work.Then(futures[next.follows], func(result Result) (Result, error) {
				if next.triples {
					triple(tensorAt(r.shared, body[i-1].to))
				}
				r.execute(next.callback)
				return result, nil
			})
		} else {
			data := filled(r.elements, int64(next.id)<<(16*r.group.Rank()))
			outs := []Buffer{Slice(data), Slice(tensorAt(r.shared, next.to))}
			ins := []Buffer{Slice(data), Slice(tensorAt(r.shared, next.from))}
			if next.twice {
				outs[1], ins[1] = outs[0], ins[0]
			}
			w := start(r.t, r.group, AllReduceCoalesced(outs, ins, Sum))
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
	overAll(t, func(t *testing.T, newWorld func(int) world) {
		for seed := range uint64(25) {
			random, ids := rand.New(rand.NewPCG(seed, 0)), 0
			program, elements := randomBody(random, &ids, 24, int(seed%3)), []int{2, 2, 300, 5000}[random.IntN(4)]
			want := [][]int64{newShared(0, elements), newShared(1, elements), newShared(2, elements)}
			sums := runInOrder(program, want)
			newWorld(3).each(func(g *Group) {
				r := &run{t: t, group: g, seed: seed, elements: elements, shared: newShared(g.Rank(), elements)}
				r.execute(program)
				assert.NoError(t, g.Close(), "seed %d", seed) // which finishes what is left
				assert.True(t, slices.Equal(want[g.Rank()], r.shared), "seed %d", seed)
				for position, id := range sums {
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
	overBoth(t, testCallbacksThatHaveNoPlace)
}

func testCallbacksThatHaveNoPlace(t *testing.T, newWorld func(int) world) {
	for _, kind := range []string{"message", "other group"} {
		for _, swapped := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, " ", swapped), func(t *testing.T) {
				w, other := newWorld(2), meet(t, store.NewMemory(), 2, Options{Name: "other"})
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
