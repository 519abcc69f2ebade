package plan

import (
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/tuning"
)

// A Request is all that a plan depends on, of one rank's share of a collective.
type Request struct {
	Shape
	// These are as in [backends.Op].
	InCounts, OutCounts []int
}

// A Shape is the part of a Request that can be a map's key.
type Shape struct {
	Kind  backends.Kind
	DType backends.DType
	Op    backends.ReduceOp
	Root  int
	// These are in bytes. A rank that has no such buffer has 0.
	InSize, OutSize int
	// InPlace is set for an all-to-all whose input is its output.
	InPlace     bool
	Compression backends.Compression
	// Feedback is set if it has a [backends.Op.Residual].
	Feedback bool
}

// RequestOf returns op's.
func RequestOf(op *backends.Op) Request {
	return Request{Shape{
		Kind: op.Kind, DType: op.DType, Op: op.Reduce, Root: op.Peer, InSize: op.In.Size(), OutSize: op.Out.Size(),
		InPlace:     op.Kind == backends.AllToAll && op.In.Size() > 0 && op.In.Equal(op.Out),
		Compression: op.Compression, Feedback: op.Residual != nil,
	}, op.InCounts, op.OutCounts}
}

// A Plan is one rank's steps in a collective, in segments. A large operation has many, so each is built when it is first needed.
type Plan struct {
	Request
	*Planner
	// Algorithm is the name of the one that was chosen.
	Algorithm string
	// Segments is how many there are.
	Segments int
	// Sent and Expected are this rank's parts for and from each rank, in a gather, scatter or all-to-all.
	Sent, Expected []Range
	// Balance is the sum of those parts' [fingerprint.BalanceOf].
	Balance uint64

	// agreement builds segment 0, and data each later one, counting from 0 again.
	agreement func(*builder)
	data      func(s *builder, index int)
	built     map[int]*Segment
}

// Segment returns one of the plan's segments, which must not be changed.
func (p *Plan) Segment(index int) *Segment {
	if s := p.built[index]; s != nil {
		return s
	}
	b := &builder{Segment: new(Segment), oneStream: p.sharesStream()}
	if index == 0 {
		p.agreement(b)
	} else {
		p.data(b, index-1)
	}
	s, weight := b.Segment, 0
	for _, steps := range s.Steps {
		for _, step := range steps {
			weight += stepWeight + len(step.From) + len(step.To)
		}
	}
	if p.admit(weight) {
		p.built[index] = s
	} else {
		clear(p.built)
	}
	return s
}

// needsAllRanks reports whether the operation is an integer mean, which is exact only if taken in one go.
func (p *Plan) needsAllRanks() bool {
	return p.Op == backends.Avg && !p.DType.Supports(backends.PremulSum)
}

// acrossHosts returns the Reduce step that combines the hosts' own results, but for its From and To.
func (p *Plan) acrossHosts(placement *topology.Placement) Step {
	step := Step{Action: Reduce, DType: p.DType, Op: p.Op}
	switch {
	case p.Op == backends.PremulSum:
		step.Op = backends.Sum
	case p.Op == backends.Avg && placement.Fewest*len(placement.Hosts) != placement.Size():
		step.Op, step.Weights = backends.PremulSum, hostWeights(placement, placement.Size())
	}
	return step
}

// hostWeights returns each host's number of ranks, divided by unit.
func hostWeights(placement *topology.Placement, unit int) []float64 {
	weights := make([]float64, len(placement.Hosts))
	for h, ranks := range placement.Hosts {
		weights[h] = float64(len(ranks)) / float64(unit)
	}
	return weights
}

func (p *Plan) in() Range  { return Range{In, 0, p.InSize} }
func (p *Plan) out() Range { return Range{Out, 0, p.OutSize} }

// parts cuts whole into a part for each rank. Nil counts mean equal ones.
func (p *Plan) parts(whole Range, counts []int) []Range {
	parts, offset := make([]Range, p.placement.Size()), whole.Offset
	for r := range parts {
		size := whole.Size / len(parts)
		if counts != nil {
			size = counts[r] * p.DType.Size()
		}
		parts[r] = Range{whole.Area, offset, size}
		offset += size
	}
	return parts
}

// onlyFor returns parts of which rank's is whole, and the others are empty.
func (p *Plan) onlyFor(rank int, whole Range) []Range {
	parts := make([]Range, p.placement.Size())
	parts[rank] = whole
	return parts
}

// join returns the parts of ranks, end to end, and their lengths in elements.
func join(parts []Range, ranks []int, dtype backends.DType) (Span, []int) {
	chosen, counts := make([]Range, len(ranks)), make([]int, len(ranks))
	for i, r := range ranks {
		chosen[i], counts[i] = parts[r], dtype.Count(parts[r].Size)
	}
	return spanOf(chosen...), counts
}

// A Planner makes and keeps one rank's plans, for a placement of several hosts.
type Planner struct {
	placement *topology.Placement
	tuning    *tuning.Table
	rank      int
	// home is the rank's host, and neighbors are that host's ranks.
	home      int
	neighbors []int
	// apart is the placement for a reduction that cannot be done host by host. It is made when needed.
	apart *topology.Placement

	roundTrip time.Duration
	plans     map[key]*Plan
	weight    int
}

type key struct {
	Shape
	counts uint64 // a digest
}

// The weight of a plan counts its ranges, each of about 24 bytes.
const (
	stepWeight = 10
	// maxWeight keeps the cache under a MiB.
	maxWeight = 1 << 15
)

// NewPlanner returns rank's Planner.
func NewPlanner(placement *topology.Placement, t *tuning.Table, rank int) *Planner {
	return &Planner{
		placement: placement, tuning: t, rank: rank, home: placement.Host[rank], neighbors: placement.Neighbors(rank),
		plans: map[key]*Plan{},
	}
}

// SetRoundTrip tells pl how far apart the hosts are. All ranks give the same, before the same collective.
func (pl *Planner) SetRoundTrip(d time.Duration) {
	pl.roundTrip = d
	clear(pl.plans)
}

// admit counts something that is to be cached. If that is too much, it empties the cache and returns false.
func (pl *Planner) admit(weight int) bool {
	if pl.weight += weight; pl.weight <= maxWeight {
		return true
	}
	clear(pl.plans)
	pl.weight = 0
	return false
}

func (pl *Planner) isLeader() bool { return pl.neighbors[0] == pl.rank }

// sharesStream reports whether both steps of a large operation use one stream, so that a segment starts
// only when the last has arrived. Among many hosts that are close, that costs less than twice the connections.
func (pl *Planner) sharesStream() bool {
	return len(pl.placement.Hosts) > pl.tuning.Radix && pl.roundTrip < time.Millisecond
}
