package plan_test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport"
)

// The checker runs every rank's plan on symbols, with no network and no arithmetic.
//
// Its transport has no buffer at all: bytes move only while both their send and their receive are
// posted. So plans that end here cannot wait in a circle on any real one. When bytes move is left
// to chance, which shows up a step that touches what is still posted. So is how far each rank runs ahead.

// A rank is one plan that is being run.
type rank struct {
	plan  *plan.Plan
	areas [plan.Areas]*area
	// inAt and outAt are where In and Out start in their areas, which are one for an operation in place.
	inAt, outAt int

	// window is the most segments that it has under way. Each phase has a queue of them.
	window, offered, delivered int
	phases                     [plan.Phases][]*segment
	agreed                     bool
}

// A segment is one that a rank has under way.
type segment struct {
	*rank
	steps   [plan.Phases][]plan.Step // those that are left
	areas   [plan.Areas]*area
	pending [plan.Transfers]int
}

func (r *segment) locate(where plan.Range) (*area, int) {
	switch where.Area {
	case plan.In:
		where.Offset += r.inAt
	case plan.Out:
		where.Offset += r.outAt
	default:
	}
	return r.areas[where.Area], where.Offset
}

func (r *segment) read(s plan.Span) (c content) {
	for _, where := range s {
		a, offset := r.locate(where)
		for _, piece := range a.read(offset, where.Size) {
			c = c.add(piece)
		}
	}
	return c
}

func (r *segment) write(s plan.Span, c content) {
	if s.Size() != c.size() {
		panic(fmt.Sprintf("%d bytes are written to %v", c.size(), s))
	}
	at := 0
	for _, where := range s {
		if (where.Area == plan.Out || where.Area == plan.Residual) && !r.agreed {
			panic("an output is written before the ranks have agreed")
		}
		a, offset := r.locate(where)
		a.write(offset, c.section(at, where.Size))
		at += where.Size
	}
}

type posting struct {
	of       *segment
	rest     plan.Range
	transfer plan.Transfer
}

// A stream is one direction between two ranks, with one tag.
type stream struct {
	from, to int
	tag      transport.Tag
}

type link struct {
	sends, receives []posting
	ready           bool // it is in the checker's list
}

// users has the one phase that may use each end of a stream, in whichever operation.
type users map[streamEnd]plan.Phase

type streamEnd struct {
	stream
	action plan.Action
}

type checker struct {
	symbols
	placement *topology.Placement
	random    *rand.Rand
	ranks     []*rank
	links     map[stream]*link
	users     users
	ready     []*link
	// sent counts the bytes that each host has sent to others, apart from fingerprints.
	sent []int
}

// run takes every plan to its end.
func (c *checker) run() (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%v", p)
		}
	}()
	for stepped := true; stepped || len(c.ready) > 0; {
		stepped = false
		for number := range c.ranks {
			for phase := range plan.Phases {
				for c.step(number, phase) {
					stepped = true
				}
			}
		}
		// Either a few links move, which leaves the others' buffers posted for long, or all do.
		for moves := []int{1, 1 + len(c.ready)/4, len(c.ready)}[c.random.IntN(3)]; moves > 0 && len(c.ready) > 0; moves-- {
			c.move(c.random.IntN(len(c.ready)))
			stepped = true
		}
	}
	for number, r := range c.ranks {
		for phase, queue := range slices.Backward(r.phases[:]) {
			if len(queue) > 0 {
				return fmt.Errorf("deadlock: rank %d is in segment %d at: %v", number, r.delivered, queue[0].steps[phase][0])
			}
		}
		if !r.agreed {
			return errors.New("a plan has no agreement")
		}
	}
	return nil
}

// step takes the next step of a rank's phase, if it can be taken now.
func (c *checker) step(number int, phase plan.Phase) bool {
	if len(c.ranks[number].phases[phase]) == 0 {
		return phase == plan.Offer && c.ranks[number].admit()
	}
	r := c.ranks[number].phases[phase][0]
	if len(r.steps[phase]) == 0 {
		r.leave(phase)
		return true
	}
	s := r.steps[phase][0]
	operands := func() (all []content) {
		for _, source := range s.From {
			all = append(all, r.read(plan.Span{source}))
		}
		return all
	}
	switch s.Action {
	case plan.Send:
		l := c.link(stream{number, s.Peer, s.Tag}, s.Action, phase)
		l.sends = append(l.sends, posting{r, s.From[0], s.Transfer})
		r.pending[s.Transfer]++
		if c.consider(l); s.From[0].Area != plan.Ours && !c.placement.SameHost(number, s.Peer) {
			c.sent[c.placement.Host[number]] += s.From.Size()
		}
	case plan.Recv:
		l := c.link(stream{s.Peer, number, s.Tag}, s.Action, phase)
		l.receives = append(l.receives, posting{r, s.To[0], s.Transfer})
		r.pending[s.Transfer]++
		r.write(s.To, content{{size: s.To.Size()}}) // a transport may write at once
		c.consider(l)
	case plan.Wait:
		if r.pending[s.Transfer] > 0 {
			return false
		}
	case plan.AwaitAgreement:
		if !r.agreed {
			return false
		}
	case plan.Copy:
		r.write(s.To, r.read(s.From))
	case plan.Reduce:
		r.write(s.To, c.reduce(operands()))
	case plan.Quantize:
		r.write(s.To, c.quantize(r.read(s.From)))
	case plan.Dequantize:
		r.write(s.To, c.dequantize(operands(), s.To.Size()))
	case plan.Remember:
		if from := r.read(s.From); !slices.Equal(c.quantize(from), r.read(s.To)) || from[0].offset != s.Residual.Offset {
			panic("what is remembered is not what was encoded")
		}
		r.write(plan.Span{s.Residual}, r.read(s.From))
	case plan.OnHost:
		return c.onHost(c.placement.Neighbors(number), phase)
	case plan.Compare:
		for i, got := range operands() {
			if !slices.Equal(got, concat(c.ranks[s.Peers[i]].areas[plan.Ours].runs)) {
				panic(fmt.Sprintf("rank %d compares with something else than rank %d's fingerprint", number, s.Peers[i]))
			}
		}
	case plan.Agreed:
		if slices.ContainsFunc(c.ranks, func(other *rank) bool { return other.offered == 0 }) {
			panic("the agreement has ended without some rank")
		}
		r.agreed = true
	case plan.CheckBalance:
		if want := c.promised(plan.Balance, false); !slices.Equal(r.read(s.From), content{{want, 0, 8}}) {
			panic("the balance that is checked is not that of all ranks")
		}
	case plan.Confirm: // none is held
	case plan.CheckLengths:
		panic("ranks that agree need no diagnosis")
	}
	r.steps[phase] = r.steps[phase][1:]
	return true
}

func (r *rank) admit() bool {
	if r.offered == r.plan.Segments || r.offered-r.delivered == r.window {
		return false
	}
	planned := r.plan.Segment(r.offered)
	s := &segment{rank: r, steps: planned.Steps, areas: r.areas}
	s.areas[plan.Staging] = newArea(content{}.add(run{size: planned.Scratch[plan.Staging]}))
	r.phases[plan.Offer], r.offered = append(r.phases[plan.Offer], s), r.offered+1
	return true
}

// leave moves a segment on, and gives it an inbox for just as long as it is promised one.
func (r *segment) leave(phase plan.Phase) {
	r.phases[phase] = r.phases[phase][1:]
	switch phase {
	case plan.Offer:
		size := r.plan.Segment(r.offered - 1 - len(r.phases[phase])).Scratch[plan.Inbox]
		r.areas[plan.Inbox] = newArea(content{}.add(run{size: size}))
	case plan.Combine:
		r.areas[plan.Inbox] = nil
	case plan.Deliver:
		if r.delivered++; r.pending != [plan.Transfers]int{} {
			panic("a segment has ended with buffers posted")
		}
		return
	default:
	}
	r.phases[phase+1] = append(r.phases[phase+1], r)
}

func (c *checker) link(s stream, action plan.Action, phase plan.Phase) *link {
	if user, used := c.users[streamEnd{s, action}]; used && user != phase {
		panic(fmt.Sprintf("two phases use stream %v", s))
	}
	if c.users[streamEnd{s, action}] = phase; c.links[s] == nil {
		c.links[s] = new(link)
	}
	return c.links[s]
}

func (c *checker) consider(l *link) {
	if !l.ready && len(l.sends) > 0 && len(l.receives) > 0 {
		l.ready, c.ready = true, append(c.ready, l)
	}
}

// move carries as much on one ready link as its first send and first receive have in common.
func (c *checker) move(index int) {
	l, last := c.ready[index], len(c.ready)-1
	l.ready, c.ready[index], c.ready = false, c.ready[last], c.ready[:last]
	from, to := l.sends[0], l.receives[0]
	size := min(from.rest.Size, to.rest.Size)
	from.rest.Size, to.rest.Size = size, size
	to.of.write(plan.Span{to.rest}, from.of.read(plan.Span{from.rest}))
	for _, queue := range []*[]posting{&l.sends, &l.receives} {
		first := &(*queue)[0]
		if first.rest.Offset, first.rest.Size = first.rest.Offset+size, first.rest.Size-size; first.rest.Size == 0 {
			first.of.pending[first.transfer]--
			*queue = (*queue)[1:]
		}
	}
	c.consider(l)
}

// onHost runs a collective of one host, if all its ranks have come to it.
func (c *checker) onHost(ranks []int, phase plan.Phase) bool {
	if phase != plan.Offer && phase != plan.Deliver {
		panic("a phase that has no bus has a step on the host")
	}
	for _, number := range slices.Backward(ranks) {
		if queue := c.ranks[number].phases[phase]; len(queue) == 0 || len(queue[0].steps[phase]) == 0 || queue[0].steps[phase][0].Action != plan.OnHost {
			return false
		}
	}
	steps, ins := make([]plan.Step, len(ranks)), make([]content, len(ranks))
	for i, number := range ranks {
		r := c.ranks[number].phases[phase][0]
		steps[i], ins[i] = r.steps[phase][0], r.read(r.steps[phase][0].From)
		if s := steps[i]; s.Collective != steps[0].Collective || s.Peer != steps[0].Peer || s.Op != steps[0].Op {
			panic(fmt.Sprintf("rank %d differs from its host, at: %v", number, s))
		}
	}
	part := func(of, to int) content {
		counts, width := steps[of].FromCounts, steps[of].DType.Size()
		return ins[of].section(sum(counts[:to])*width, counts[to]*width)
	}
	column := func(to int) (parts []content) {
		for of := range ranks {
			parts = append(parts, part(of, to))
		}
		return parts
	}
	all := concat(ins...)
	for i, number := range ranks {
		r, s := c.ranks[number].phases[phase][0], steps[i]
		switch isRoot := i == s.Peer; {
		case s.Collective == backends.Broadcast && !isRoot:
			r.write(s.To, ins[s.Peer])
		case s.Collective == backends.Reduce && isRoot:
			r.write(s.To, c.reduce(ins))
		case s.Collective == backends.Gather && isRoot, s.Collective == backends.AllGather:
			requireCounts(s, ins)
			r.write(s.To, all)
		case s.Collective == backends.Scatter:
			r.write(s.To, part(s.Peer, i))
		case s.Collective == backends.ReduceScatter:
			r.write(s.To, c.reduce(column(i)))
		case s.Collective == backends.AllToAll:
			requireCounts(s, column(i))
			r.write(s.To, concat(column(i)...))
		}
		r.steps[phase] = r.steps[phase][1:]
	}
	return true
}

func requireCounts(s plan.Step, parts []content) {
	for i, part := range parts {
		if s.ToCounts[i]*s.DType.Size() != part.size() {
			panic(fmt.Sprintf("%v: part %d has %d bytes, not %d elements", s, i, part.size(), s.ToCounts[i]))
		}
	}
}

func sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
}

// promised returns the reduction of all ranks' area in the documented order: each
// host's ranks and then the hosts, or if flat all ranks in one go.
func (c *checker) promised(of plan.Area, flat bool) value {
	key := fmt.Sprint("promised", of, flat)
	if c.symbols[key] != 0 {
		return c.symbols[key]
	}
	c.symbols[key] = cmp.Or(c.reduce(c.partials(of, flat, 1))[0].value, -1)
	return c.symbols[key]
}

// partials returns the first size bytes of each host's own reduction.
func (c *checker) partials(of plan.Area, flat bool, size int) (hosts []content) {
	byHost := map[int][]content{}
	for number := range c.ranks {
		first := c.placement.Neighbors(number)[0]
		if flat {
			first = number
		}
		byHost[first] = append(byHost[first], content{{c.of(of, number), 0, size}})
	}
	for number := range c.ranks {
		if byHost[number] != nil {
			hosts = append(hosts, c.reduce(byHost[number]))
		}
	}
	return hosts
}

// compressed returns the documented result of a compressed all-reduce: each host's partial
// is quantized once and, beyond two hosts, their sum once more.
func (c *checker) compressed(size int) content {
	if size == 0 {
		return nil
	}
	hosts := c.partials(plan.In, false, size)
	for i := range hosts {
		hosts[i] = c.quantize(hosts[i])
	}
	sum := c.dequantize(hosts, size)
	if len(hosts) > 2 {
		sum = c.dequantize([]content{c.quantize(sum)}, size)
	}
	return sum
}
