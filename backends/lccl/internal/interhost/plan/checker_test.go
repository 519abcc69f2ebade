package plan_test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"

	"lccl/backends"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/topology"
)

// The checker runs every rank's plan on symbols, with no network and no arithmetic.
//
// Its transport has no buffer at all: bytes move only while both their send and their receive are
// posted. So plans that end here cannot wait in a circle on any real one. When bytes move is left
// to chance, which shows up a step that touches what is still posted.

// A value names where some bytes come from: one rank's buffer, or a reduction of other values.
type value int

// A run is size bytes of a value, from offset on. Bytes that were never written have the value 0.
type run struct {
	value        value
	offset, size int
}

type content []run

func (c content) add(r run) content {
	last := len(c) - 1
	switch {
	case r.size == 0:
	case last >= 0 && c[last].value == r.value && (r.value == 0 || c[last].offset+c[last].size == r.offset):
		c[last].size += r.size
	default:
		c = append(c, r)
	}
	return c
}

func (c content) size() (size int) {
	for _, r := range c {
		size += r.size
	}
	return size
}

// section returns bytes [offset, offset+size) of c.
func (c content) section(offset, size int) (part content) {
	for _, r := range c {
		if from, to := max(offset, 0), min(offset+size, r.size); from < to {
			part = part.add(run{r.value, r.offset + from, to - from})
		}
		offset -= r.size
	}
	return part
}

func concat(contents ...content) (all content) {
	for _, r := range slices.Concat(contents...) {
		all = all.add(r)
	}
	return all
}

// symbols gives equal expressions one value.
type symbols map[string]value

func (s symbols) of(description ...any) value {
	key := fmt.Sprintln(description...)
	if s[key] == 0 {
		s[key] = value(len(s) + 1)
	}
	return s[key]
}

// reduce combines operands in their order. Those that are not the same bytes of their values give no value.
func (s symbols) reduce(operands []content) (result content) {
	if len(operands) == 1 {
		return operands[0]
	}
	for at, size := 0, operands[0].size(); at < size; {
		values, first := make([]value, len(operands)), operands[0].section(at, size-at)[0]
		valid := true
		for i, operand := range operands {
			r := operand.section(at, first.size)[0]
			values[i], first.size, valid = r.value, r.size, valid && r.value != 0 && r.offset == first.offset
		}
		if first.value = 0; valid {
			first.value = s.of(values)
		}
		result, at = result.add(first), at+first.size
	}
	return result
}

// An area is runs in order of where they start.
type area struct {
	starts []int
	runs   []run
	size   int
}

func newArea(c content) *area {
	a := &area{size: c.size()}
	for at, i := 0, 0; i < len(c); at, i = at+c[i].size, i+1 {
		a.starts, a.runs = append(a.starts, at), append(a.runs, c[i])
	}
	return a
}

// split makes a run start at offset, and returns its index.
func (a *area) split(offset int) int {
	if offset < 0 || offset > a.size {
		panic(fmt.Sprintf("offset %d is outside an area of %d", offset, a.size))
	}
	i := sort.SearchInts(a.starts, offset)
	if offset < a.size && (i == len(a.starts) || a.starts[i] != offset) {
		whole, head := a.runs[i-1], offset-a.starts[i-1]
		a.runs[i-1].size = head
		a.starts, a.runs = slices.Insert(a.starts, i, offset), slices.Insert(a.runs, i, run{whole.value, whole.offset + head, whole.size - head})
	}
	return i
}

func (a *area) read(offset, size int) content {
	from := a.split(offset)
	to := a.split(offset + size)
	return concat(a.runs[from:to])
}

func (a *area) write(offset int, c content) {
	from := a.split(offset)
	to := a.split(offset + c.size())
	written := newArea(c)
	for i := range written.starts {
		written.starts[i] += offset
	}
	a.starts, a.runs = slices.Replace(a.starts, from, to, written.starts...), slices.Replace(a.runs, from, to, written.runs...)
}

// A rank is one plan that is being run.
type rank struct {
	plan  *plan.Plan
	areas [plan.Areas]*area
	// inAt and outAt are where In and Out start in their areas, which are one for an operation in place.
	inAt, outAt int

	stage     int
	steps     []plan.Step
	posted    int
	transfers map[int]int
	agreed    bool
}

func (r *rank) locate(where plan.Range) (*area, int) {
	switch where.Area {
	case plan.In:
		where.Offset += r.inAt
	case plan.Out:
		where.Offset += r.outAt
	default:
	}
	return r.areas[where.Area], where.Offset
}

func (r *rank) read(s plan.Span) (c content) {
	for _, where := range s {
		a, offset := r.locate(where)
		for _, piece := range a.read(offset, where.Size) {
			c = c.add(piece)
		}
	}
	return c
}

func (r *rank) write(s plan.Span, c content) {
	if s.Size() != c.size() {
		panic(fmt.Sprintf("%d bytes are written to %v", c.size(), s))
	}
	at := 0
	for _, where := range s {
		if where.Area == plan.Out && !r.agreed {
			panic("an output is written before the ranks have agreed")
		}
		a, offset := r.locate(where)
		a.write(offset, c.section(at, where.Size))
		at += where.Size
	}
}

type posting struct {
	rest     plan.Range
	transfer int
}

// A link is one direction between two ranks.
type link struct {
	from, to        *rank
	sends, receives []posting
	ready           bool // it is in the checker's list
}

type checker struct {
	symbols
	placement *topology.Placement
	random    *rand.Rand
	ranks     []*rank
	links     map[[2]int]*link
	ready     []*link
	// sent counts the bytes that each host has sent to others, fingerprints aside.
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
			for c.step(number) {
				stepped = true
			}
		}
		// Either a few links move, which leaves the others' buffers posted for long, or all do.
		for moves := []int{1, 1 + len(c.ready)/4, len(c.ready)}[c.random.IntN(3)]; moves > 0 && len(c.ready) > 0; moves-- {
			c.move(c.random.IntN(len(c.ready)))
			stepped = true
		}
	}
	for number, r := range c.ranks {
		if len(r.steps) > 0 {
			return fmt.Errorf("deadlock: rank %d is in stage %d at: %v", number, r.stage-1, r.steps[0])
		}
		if !r.agreed {
			return errors.New("a plan has no agreement")
		}
	}
	return nil
}

// step takes a rank's next step, if it can be taken now.
func (c *checker) step(number int) bool {
	r := c.ranks[number]
	if len(r.steps) == 0 {
		return c.nextStage(r)
	}
	switch s := r.steps[0]; s.Action {
	case plan.Send:
		l := c.link(number, s.Peer)
		l.sends, r.posted = append(l.sends, posting{rest: s.From[0]}), r.posted+1
		if c.consider(l); s.From[0].Area != plan.Ours && !c.placement.SameHost(number, s.Peer) {
			c.sent[c.placement.Host[number]] += s.From.Size()
		}
	case plan.Recv:
		l := c.link(s.Peer, number)
		l.receives, r.posted = append(l.receives, posting{s.To[0], s.Transfer}), r.posted+1
		r.transfers[s.Transfer]++
		c.consider(l)
	case plan.Wait:
		if s.Transfer == 0 && r.posted > 0 || r.transfers[s.Transfer] > 0 {
			return false
		}
	case plan.Copy:
		r.write(s.To, r.read(s.From))
	case plan.Reduce:
		operands := make([]content, len(s.From))
		for i, source := range s.From {
			operands[i] = r.read(plan.Span{source})
		}
		r.write(s.To, c.reduce(operands))
	case plan.OnHost:
		return c.onHost(c.placement.Neighbors(number))
	case plan.Compare:
		got, want := r.read(plan.Span{{Area: plan.Theirs, Size: r.areas[plan.Theirs].size}}), c.ranks[s.Peer].areas[plan.Ours].runs
		if !slices.Equal(got, concat(want)) {
			panic(fmt.Sprintf("rank %d compares with something else than rank %d's fingerprint", number, s.Peer))
		}
	case plan.Agreed:
		if slices.ContainsFunc(c.ranks, func(other *rank) bool { return other.stage == 0 }) {
			panic("the agreement has ended without some rank")
		}
		r.agreed = true
	case plan.CheckBalance:
		if want := c.promised(plan.Balance, false); !slices.Equal(r.read(s.From), content{{want, 0, 8}}) {
			panic("the balance that is checked is not that of all ranks")
		}
	case plan.Push:
	}
	r.steps = r.steps[1:]
	return true
}

func (c *checker) nextStage(r *rank) bool {
	if r.posted > 0 {
		panic("a stage has ended with buffers posted")
	}
	if r.stage == r.plan.Stages {
		return false
	}
	stage := r.plan.Stage(r.stage)
	for a := plan.Blocks; a < plan.Areas; a++ {
		r.areas[a] = newArea(content{}.add(run{size: stage.Scratch[a]}))
	}
	r.steps, r.stage = stage.Steps, r.stage+1
	return true
}

func (c *checker) link(from, to int) *link {
	key := [2]int{from, to}
	if c.links[key] == nil {
		c.links[key] = &link{from: c.ranks[from], to: c.ranks[to]}
	}
	return c.links[key]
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
	from, to := &l.sends[0].rest, &l.receives[0].rest
	size := min(from.Size, to.Size)
	l.to.write(plan.Span{{Area: to.Area, Offset: to.Offset, Size: size}}, l.from.read(plan.Span{{Area: from.Area, Offset: from.Offset, Size: size}}))
	from.Offset, from.Size, to.Offset, to.Size = from.Offset+size, from.Size-size, to.Offset+size, to.Size-size
	if from.Size == 0 {
		l.sends = l.sends[1:]
		l.from.posted--
	}
	if to.Size == 0 {
		l.to.transfers[l.receives[0].transfer]--
		l.receives = l.receives[1:]
		l.to.posted--
	}
	c.consider(l)
}

// onHost runs a collective of one host, if all its ranks have come to it.
func (c *checker) onHost(ranks []int) bool {
	steps, ins := make([]plan.Step, len(ranks)), make([]content, len(ranks))
	for _, number := range slices.Backward(ranks) {
		if r := c.ranks[number]; len(r.steps) == 0 || r.steps[0].Action != plan.OnHost {
			return false
		}
	}
	for i, number := range ranks {
		r := c.ranks[number]
		steps[i], ins[i] = r.steps[0], r.read(r.steps[0].From)
		if s := steps[i]; r.posted > 0 || s.Collective != steps[0].Collective || s.Peer != steps[0].Peer || s.Op != steps[0].Op {
			panic(fmt.Sprintf("rank %d has buffers posted, or differs from its host, at: %v", number, s))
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
		r, s := c.ranks[number], steps[i]
		switch isRoot := i == s.Peer; {
		case s.Collective == backends.Broadcast && !isRoot:
			r.write(s.To, ins[s.Peer])
		case s.Collective == backends.Reduce && isRoot:
			r.write(s.To, c.reduce(ins))
		case s.Collective == backends.Gather && isRoot, s.Collective == backends.AllGather:
			requireCounts(s, ins)
			r.write(s.To, all)
		case s.Collective == backends.ReduceScatter:
			r.write(s.To, c.reduce(column(i)))
		case s.Collective == backends.AllToAll:
			requireCounts(s, column(i))
			r.write(s.To, concat(column(i)...))
		}
		r.steps = r.steps[1:]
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
	byHost := map[int][]content{}
	for number := range c.ranks {
		first := c.placement.Neighbors(number)[0]
		if flat {
			first = number
		}
		byHost[first] = append(byHost[first], content{{c.of(of, number), 0, 1}})
	}
	var hosts []content
	for number := range c.ranks {
		if byHost[number] != nil {
			hosts = append(hosts, c.reduce(byHost[number]))
		}
	}
	c.symbols[key] = cmp.Or(c.reduce(hosts)[0].value, -1)
	return c.symbols[key]
}
