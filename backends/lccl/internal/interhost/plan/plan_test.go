package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/tuning"
)

// tiny makes a few hundred bytes take several segments and chunks.
var tiny = tuning.Table{MinChunk: 32, Small: 128, Segment: 256, Radix: 3, WireRate: 1e6}

// A collective is one operation of all ranks, on elements of 4 bytes.
type collective struct {
	kind  backends.Kind
	dtype backends.DType
	op    backends.ReduceOp
	root  int
	// count is the length of the tensor, or of a part. Uneven parts have from none to twice as many.
	count   int
	uneven  bool
	inPlace func(rank int) bool
	// compress is for an all-reduce, in which even ranks then have a residual.
	compress bool
}

// A cluster is where collectives are checked.
type cluster struct {
	placement *topology.Placement
	table     *tuning.Table
	roundTrip time.Duration
	users     users
}

func near(placement *topology.Placement, table *tuning.Table) cluster {
	return cluster{placement: placement, table: table, users: users{}}
}

const width = 4

// part returns the length of a part that belongs to two ranks. It is symmetric, so that an all-to-all can be in place.
func (o collective) part(a, b int) int {
	if !o.uneven {
		return o.count
	}
	return o.count * ((a + b + o.root) % 3)
}

func (o collective) counts(size int, of func(int) int) (counts []int) {
	for r := range size {
		counts = append(counts, of(r))
	}
	return counts
}

// share returns a rank's request, where its input and output start in its memory if they share any, and what
// its output is to hold. Expecting that is the oracle, and asks nothing of the product but who shares a host.
func (o collective) share(c *checker, me int) (r plan.Request, inAt, outAt int, want func() content) {
	size := c.placement.Size()
	r.Shape = plan.Shape{Kind: o.kind, DType: o.dtype, Op: o.op, Root: o.root}
	input := func(rank, first, count int) content {
		return content{}.add(run{c.of(plan.In, rank), first * width, count * width})
	}
	reduction := func(first, count int) content {
		return content{}.add(run{c.promised(plan.In, o.op == backends.Avg && o.dtype == backends.Int32), first * width, count * width})
	}
	ownParts := o.counts(size, func(rank int) int { return o.part(rank, 0) })
	each := func(part func(from int) content) func() content {
		return func() (all content) {
			for from := range size {
				for _, r := range part(from) {
					all = all.add(r)
				}
			}
			return all
		}
	}
	want = func() content { return nil }
	switch isRoot := me == o.root; o.kind {
	case backends.Broadcast:
		r.InSize, r.OutSize, want = o.count*width, o.count*width, func() content { return input(o.root, 0, o.count) }
	case backends.AllReduce, backends.Reduce:
		if r.InSize = o.count * width; isRoot || o.kind == backends.AllReduce {
			r.OutSize, want = r.InSize, func() content { return reduction(0, o.count) }
		}
		if o.compress {
			r.Compression, r.Feedback, want = backends.CompressInt8, me%2 == 0, func() content { return c.compressed(r.InSize) }
		}
	case backends.AllGather, backends.Gather:
		if r.InSize = ownParts[me] * width; isRoot || o.kind == backends.AllGather {
			r.OutSize, r.OutCounts, inAt = sum(ownParts)*width, ownParts, sum(ownParts[:me])*width
			want = each(func(from int) content { return input(from, 0, ownParts[from]) })
		}
	case backends.ReduceScatter, backends.Scatter:
		r.OutSize, want = ownParts[me]*width, func() content { return reduction(sum(ownParts[:me]), ownParts[me]) }
		if o.kind == backends.Scatter {
			want = func() content { return input(o.root, sum(ownParts[:me]), ownParts[me]) }
		}
		if isRoot || o.kind == backends.ReduceScatter {
			r.InSize, r.InCounts, outAt = sum(ownParts)*width, ownParts, sum(ownParts[:me])*width
		}
	case backends.AllToAll:
		r.InCounts = o.counts(size, func(peer int) int { return o.part(me, peer) })
		r.OutCounts, r.InSize, r.OutSize, r.InPlace = r.InCounts, sum(r.InCounts)*width, sum(r.InCounts)*width, o.inPlace(me)
		want = each(func(from int) content {
			return input(from, sum(o.counts(me, func(peer int) int { return o.part(from, peer) })), o.part(from, me))
		})
	default:
	}
	return r, inAt, outAt, want
}

// check runs o's plans, and returns the checker if every rank's output is right. Tamper may change a plan first.
func check(random *rand.Rand, on cluster, o collective, tamper func(int, *plan.Plan)) (*checker, error) {
	placement := on.placement
	c := &checker{
		symbols: symbols{}, placement: placement, random: random, links: map[stream]*link{}, users: on.users,
		sent: make([]int, len(placement.Hosts)),
	}
	var wants []func() content
	for me := range placement.Size() {
		request, inAt, outAt, want := o.share(c, me)
		planner := plan.NewPlanner(placement, on.table, me)
		planner.SetRoundTrip(on.roundTrip)
		r := &rank{plan: planner.For(request), window: []int{1, 2, 100}[random.IntN(3)]}
		r.areas[plan.Ours] = newArea(content{{c.of(plan.Ours, me), 0, plan.HeaderSize}})
		r.areas[plan.Residual] = newArea(content{}.add(run{size: request.InSize}))
		r.areas[plan.Balance] = newArea(content{{c.of(plan.Balance, me), 0, 8}})
		input := content{}.add(run{c.of(plan.In, me), 0, request.InSize})
		r.areas[plan.In], r.areas[plan.Out] = newArea(input), newArea(content{}.add(run{size: request.OutSize}))
		if (o.kind == backends.Broadcast || o.inPlace(me)) && request.InSize > 0 && request.OutSize > 0 {
			both := newArea(content{{size: max(request.InSize, request.OutSize)}})
			both.write(inAt, input)
			r.areas[plan.In], r.areas[plan.Out], r.inAt, r.outAt = both, both, inAt, outAt
		}
		if tamper != nil {
			tamper(me, r.plan)
		}
		c.ranks, wants = append(c.ranks, r), append(wants, want)
	}
	if err := c.run(); err != nil {
		return nil, err
	}
	for me, r := range c.ranks {
		if got, want := (&segment{rank: r, areas: r.areas}).read(plan.Span{{Area: plan.Out, Size: r.plan.OutSize}}), wants[me](); !slices.Equal(got, want) {
			return nil, fmt.Errorf("rank %d, by %s, has %v, not %v", me, r.plan.Algorithm, got, want)
		}
	}
	return c, nil
}

// randomPlacement has at least two hosts, which may differ in size and be interleaved.
func randomPlacement(random *rand.Rand, size int) *topology.Placement {
	hosts, style := 2+random.IntN(size-1), random.IntN(3)
	labels := make([]int, size)
	for rank := range labels {
		labels[rank] = []int{rank * hosts / size, rank % hosts, random.IntN(hosts)}[style]
	}
	labels[0], labels[size-1] = 0, max(labels[size-1], 1)
	return topology.Place(size, func(rank int) int { return labels[rank] })
}

var kinds = []backends.Kind{
	backends.Barrier, backends.Broadcast, backends.AllReduce, backends.Reduce, backends.AllGather,
	backends.Gather, backends.Scatter, backends.ReduceScatter, backends.AllToAll,
}

func randomCollective(random *rand.Rand, kind backends.Kind, size, count int) collective {
	inPlace := random.Uint64()
	o := collective{
		kind: kind, dtype: backends.Float32, count: count, uneven: random.IntN(2) == 0,
		inPlace: func(rank int) bool { return inPlace>>(rank%64)&1 == 1 },
	}
	switch kind {
	case backends.Broadcast, backends.Reduce, backends.Gather, backends.Scatter:
		o.root = random.IntN(size)
	default:
	}
	if kind == backends.AllReduce || kind == backends.Reduce || kind == backends.ReduceScatter {
		o.op = []backends.ReduceOp{backends.Sum, backends.Sum, backends.Avg, backends.PremulSum}[random.IntN(4)]
		if o.op == backends.Avg && random.IntN(2) == 0 && size <= 64 {
			o.dtype = backends.Int32
		}
	}
	return o
}

func TestPlansOfRandomPlacements(t *testing.T) {
	used := map[string]bool{}
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		placement := randomPlacement(random, 2+random.IntN([]int{3, 8, 24}[seed%3]))
		on := near(placement, &tiny)
		on.roundTrip = time.Duration(random.IntN(2)) * time.Second
		all := []collective{{
			kind: backends.AllReduce, dtype: backends.Float32, op: []backends.ReduceOp{backends.Sum, backends.Avg}[seed%2],
			count: random.IntN([]int{300, 9000}[random.IntN(2)]), inPlace: func(rank int) bool { return rank%3 > 0 }, compress: true,
		}}
		for _, kind := range kinds {
			all = append(all, randomCollective(random, kind, placement.Size(), random.IntN([]int{2, 12, 300}[random.IntN(3)])))
		}
		for _, o := range all {
			c, err := check(random, on, o, nil)
			require.NoError(t, err, "seed %d: %+v on %v", seed, o, placement.Hosts)
			used[c.ranks[0].plan.Algorithm] = true
		}
	}
	assert.Len(t, used, 7, "some algorithm was never chosen")
}

// Operations that have a part for each rank take the square of the size to check, so the largest groups leave them out.
func TestPlansOfLargePlacements(t *testing.T) {
	for _, c := range []struct {
		size, hosts, count int
		kinds              []backends.Kind
	}{
		{128, 20, 200, kinds},
		{512, 32, 1 << 19, []backends.Kind{backends.AllReduce}},
		{4096, 512, 8, []backends.Kind{backends.Barrier, backends.Broadcast, backends.AllReduce, backends.Reduce}},
	} {
		if testing.Short() && c.size > 128 {
			continue
		}
		random := rand.New(rand.NewPCG(uint64(c.size), 0))
		placement := topology.Place(c.size, func(rank int) int { return (rank + rank/1000) * c.hosts / c.size })
		for _, kind := range c.kinds {
			_, err := check(random, near(placement, &tuning.Default), randomCollective(random, kind, c.size, c.count), nil)
			require.NoError(t, err, "%v of %d ranks", kind, c.size)
		}
	}
}

func largeAllReduce(count int) collective {
	return collective{kind: backends.AllReduce, dtype: backends.Float32, op: backends.Sum, count: count, inPlace: func(int) bool { return true }}
}

func TestALargeAllReduceSendsTheLeastAndHoldsLittle(t *testing.T) {
	const hosts, count = 4, 1 << 22
	placement := topology.Place(3*hosts, func(rank int) int { return rank % hosts })
	c, err := check(rand.New(rand.NewPCG(1, 0)), near(placement, &tuning.Default), largeAllReduce(3*count), nil)
	require.NoError(t, err)
	assert.Equal(t, slices.Repeat([]int{2 * 3 * count * width * (hosts - 1) / hosts}, hosts), c.sent)
	for index := range c.ranks[0].plan.Segments {
		assert.LessOrEqual(t, sum(c.ranks[0].plan.Segment(index).Scratch[:]), 2<<20)
	}
}

func TestTheCheckerFindsFaults(t *testing.T) {
	placement := topology.Apart(3)
	last := func(steps []plan.Step, action plan.Action) *plan.Step {
		for i := range slices.Backward(steps) {
			if steps[i].Action == action {
				return &steps[i]
			}
		}
		return nil
	}
	drop := func(step *plan.Step) { *step = plan.Step{Action: plan.Copy} }
	for complaint, spoil := range map[string]func(s *plan.Segment){
		"deadlock":             func(s *plan.Segment) { drop(last(s.Steps[plan.Combine], plan.Send)) },
		"with buffers posted":  func(s *plan.Segment) { drop(last(s.Steps[plan.Deliver], plan.Wait)) },
		"rank 0, by two steps": func(s *plan.Segment) { slices.Reverse(last(s.Steps[plan.Combine], plan.Reduce).From) },
		"two phases use":       func(s *plan.Segment) { last(s.Steps[plan.Combine], plan.Send).Tag = 0 },
	} {
		_, err := check(rand.New(rand.NewPCG(1, 0)), near(placement, &tiny), largeAllReduce(48), func(rank int, p *plan.Plan) {
			if rank == 1 {
				spoil(p.Segment(1))
			}
		})
		assert.ErrorContains(t, err, complaint)
	}
}

func TestTheRoundTripChoosesTheAlgorithm(t *testing.T) {
	for _, c := range []struct {
		hosts, size int
		roundTrip   time.Duration
		want        string
	}{
		{2, 25 << 20, 30 * time.Millisecond, "one step"},
		{2, 25 << 20, 0, "one step"},
		{4, 256 << 10, 20 * time.Millisecond, "one step"},
		{4, 256 << 10, 100 * time.Microsecond, "two steps"},
		{4, 25 << 20, 20 * time.Millisecond, "two steps"},
		{64, 256 << 10, time.Second, "two steps"},
	} {
		planner := plan.NewPlanner(topology.Apart(c.hosts), &tuning.Default, 0)
		planner.SetRoundTrip(c.roundTrip)
		shape := plan.Shape{Kind: backends.AllReduce, DType: backends.Float32, Op: backends.Sum, InSize: c.size, OutSize: c.size}
		assert.Equal(t, c.want, planner.For(plan.Request{Shape: shape}).Algorithm, "%+v", c)
	}
}

func TestPlansAreCachedAndCanBePrinted(t *testing.T) {
	planner := plan.NewPlanner(topology.Apart(2), &tuning.Default, 0)
	request := plan.Request{Shape: plan.Shape{Kind: backends.AllReduce, DType: backends.Float32, Op: backends.Sum, InSize: 8, OutSize: 8}}
	first := planner.For(request).Segment(0)
	assert.Same(t, first, planner.For(request).Segment(0))
	assert.Equal(t, `offer: copy from [in[0:8]] to [staging[64:72]]
offer: send second, rank 1, tag 0, from [ours[0:29]]
offer: send second, rank 1, tag 0, from [staging[64:72]]
receive: recv fingerprints, rank 1, tag 0, to [inbox[0:29]]
receive: recv first, rank 1, tag 0, to [staging[72:80]]
combine: wait fingerprints
combine: compare ranks [1] from [inbox[0:29]]
combine: wait first
combine: reduce from [staging[64:72] staging[72:80]] to [staging[0:8]]
combine: confirm
combine: agreed
deliver: wait second
deliver: copy from [staging[0:8]] to [out[0:8]]
`, first.String())

	for size := range 5000 {
		other := request
		other.InSize, other.OutSize = 12+4*size, 12+4*size
		planner.For(other).Segment(0)
	}
	assert.NotSame(t, first, planner.For(request).Segment(0), "the cache is not bounded")
}
