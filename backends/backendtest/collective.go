package backendtest

import (
	"errors"
	"fmt"
	"slices"

	"lccl/backends"
)

// The kinds of collective that have dense buffers.
var (
	moving = []backends.Kind{
		backends.Broadcast, backends.AllGather, backends.Gather, backends.Scatter, backends.AllToAll,
	}
	reducing  = []backends.Kind{backends.AllReduce, backends.Reduce, backends.ReduceScatter}
	withData  = slices.Concat(moving, reducing)
	withRoots = []backends.Kind{backends.Broadcast, backends.Reduce, backends.Gather, backends.Scatter}
)

// A collective describes one operation on all ranks. What it leaves open is drawn at random.
type collective struct {
	kind  backends.Kind
	dtype backends.DType
	// op is ignored by kinds that do not reduce.
	op backends.ReduceOp
	// count is the elements in the buffer, or in each part for kinds that have parts.
	count int
	// uneven makes parts anything from empty to count.
	uneven       bool
	rootedAtZero bool
	// inPlace and layout choose for each rank. Nil means out of place, and plain.
	inPlace func(rank int) bool
	layout  func(rank int) layout
	// inputs, if set, replaces the random ones.
	inputs [][]byte
}

// A step is a collective that is ready to run.
type step struct {
	name   string
	shares []share
}

// A share is one rank's operation, and the way to tell that it did right.
type share struct {
	op      *backends.Op
	tensors []*tensor
	// out is the tensor that holds Out, if any.
	out    *tensor
	verify func() error
}

// A plan is a collective as plain data: what each rank has, and what it must get.
type plan struct {
	collective
	root    int
	factors []float64
	hosts   []int
	// sent[i][j] is the elements that rank i has for rank j.
	sent [][]int
	// in and out are nil for a rank that has no such buffer.
	in, out [][]byte
}

func (w *world) newPlan(c collective) *plan {
	size := w.size()
	p := &plan{collective: c, factors: make([]float64, size), in: make([][]byte, size), out: make([][]byte, size)}
	if p.hosts = w.hosts; !slices.Contains(reducing, c.kind) {
		p.op = 0
	}
	if slices.Contains(withRoots, c.kind) && !c.rootedAtZero {
		p.root = w.rng.IntN(size)
	}
	p.sent = w.drawParts(c)
	for rank := range size {
		if p.op == backends.PremulSum {
			p.factors[rank] = w.drawFactor(c.dtype, rank)
		}
		count := p.sent[rank][0]
		if p.cutsIn() {
			count = sum(p.sent[rank])
		}
		switch {
		case c.inputs != nil:
			p.in[rank] = c.inputs[rank]
		case p.op != 0 && w.ownArithmetic():
			p.in[rank] = benignElements(w.rng, c.dtype, p.op, count, size)
		case p.op != 0:
			p.in[rank] = elements(w.rng, c.dtype, count, 2*size)
		case c.kind != backends.Scatter || rank == p.root:
			p.in[rank] = noise(w.rng, count*c.dtype.Size())
		}
	}
	for rank := range size {
		p.out[rank] = p.expect(rank)
	}
	return p
}

func (w *world) drawFactor(dtype backends.DType, rank int) float64 {
	if w.ownArithmetic() {
		return benignFactor(w.rng, dtype)
	}
	return pick(w.rng, 0.5, -3, 0.1, 1/float64(rank+3), w.rng.NormFloat64())
}

func (w *world) drawParts(c collective) [][]int {
	draw := func() []int {
		parts := slices.Repeat([]int{c.count}, w.size())
		for i := range parts {
			if c.uneven {
				parts[i] = pick(w.rng, 0, c.count, w.rng.IntN(c.count+1))
			}
		}
		return parts
	}
	shared, sent := draw(), make([][]int, w.size())
	for rank := range sent {
		switch c.kind {
		case backends.AllToAll:
			sent[rank] = draw()
		case backends.Scatter, backends.ReduceScatter:
			sent[rank] = shared
		case backends.AllGather, backends.Gather:
			sent[rank] = slices.Repeat([]int{shared[rank]}, w.size())
		default:
			sent[rank] = slices.Repeat([]int{c.count}, w.size())
		}
	}
	return sent
}

func sum(counts []int) (total int) {
	for _, n := range counts {
		total += n
	}
	return total
}

// cutsIn and cutsOut report whether the buffer has a part for each rank.
func (p *plan) cutsIn() bool {
	return p.kind == backends.Scatter || p.kind == backends.ReduceScatter || p.kind == backends.AllToAll
}

func (p *plan) cutsOut() bool {
	return p.kind == backends.Gather || p.kind == backends.AllGather || p.kind == backends.AllToAll
}

// part returns what one rank has for another.
func (p *plan) part(from, to int) []byte {
	if !p.cutsIn() {
		return p.in[from]
	}
	return p.in[from][sum(p.sent[from][:to])*p.dtype.Size():][:p.sent[from][to]*p.dtype.Size()]
}

func (p *plan) expect(rank int) []byte {
	switch {
	case p.kind == backends.Broadcast, p.kind == backends.Scatter:
		return p.part(p.root, rank)
	case (p.kind == backends.Reduce || p.kind == backends.Gather) && rank != p.root:
		return nil
	case (p.kind == backends.AllReduce || p.kind == backends.AllGather) && rank > 0:
		return p.out[0]
	}
	parts, all := make([][]byte, len(p.in)), []byte{}
	for from := range parts {
		parts[from] = p.part(from, rank)
	}
	if p.op != 0 {
		return reduceByHost(p.dtype, p.op, parts, p.factors, p.hosts)
	}
	for _, part := range parts {
		all = append(all, part...)
	}
	return all
}

// prepare numbers c as the world's next collective, and lays out its buffers.
func (w *world) prepare(c collective) step {
	if c.kind == backends.Barrier {
		return w.prepareBarrier()
	}
	w.seq++
	p := w.newPlan(c)
	s := step{name: fmt.Sprintf("%v #%d of %d %v, op %d, root %d, uneven %t",
		p.kind, w.seq, p.count, p.dtype, p.op, p.root, p.uneven)}
	for rank := range w.size() {
		s.shares = append(s.shares, w.share(p, rank))
	}
	return s
}

func (w *world) prepareBarrier() step {
	w.seq++
	s := step{name: fmt.Sprintf("barrier #%d", w.seq)}
	for range w.size() {
		op := &backends.Op{Kind: backends.Barrier, Seq: w.seq}
		s.shares = append(s.shares, share{op: op, verify: func() error { return nil }})
	}
	return s
}

// counts returns parts as an Op gives them. Equal parts may be spelled out or not, rank by rank.
func (w *world) counts(parts []int) []int {
	if slices.Min(parts) == slices.Max(parts) && w.rng.IntN(2) == 0 {
		return nil
	}
	return slices.Clone(parts)
}

func (w *world) share(p *plan, rank int) share {
	op := &backends.Op{Kind: p.kind, DType: p.dtype, Reduce: p.op, Seq: w.seq, Peer: p.root, Factor: p.factors[rank]}
	in, out := p.in[rank], p.out[rank]
	received := make([]int, w.size())
	for from := range received {
		received[from] = p.sent[from][rank]
	}
	if p.cutsIn() && in != nil {
		op.InCounts = w.counts(p.sent[rank])
	}
	if p.cutsOut() && out != nil {
		op.OutCounts = w.counts(received)
	}
	s := share{op: op}
	var checks []func() error
	// hold makes a tensor that starts as before, and must end as after.
	hold := func(role string, before, after []byte) *tensor {
		l := plain
		if p.layout != nil {
			l = p.layout(rank)
		}
		x := w.place(l, p.dtype, before)
		s.tensors = append(s.tensors, x)
		checks = append(checks, func() error {
			want := after
			if p.op == backends.Avg && role != "input" && w.ownArithmetic() {
				want = nearMean(p.dtype, after, x.read(), w.size())
			}
			if err := x.holds(p.op != 0 && role != "input", want); err != nil {
				return fmt.Errorf("the %v %s: %w", l, role, err)
			}
			return nil
		})
		return x
	}

	inPlace := p.inPlace != nil && p.inPlace(rank) && in != nil && out != nil &&
		(p.kind != backends.AllToAll || slices.Equal(p.sent[rank], received))
	switch {
	case !inPlace && p.kind != backends.Broadcast:
		if in != nil {
			op.In = hold("input", in, in).buffer
		}
		if out != nil {
			s.out = hold("output", noise(w.rng, len(out)), out)
			op.Out = s.out.buffer
		}
	case p.cutsIn() == p.cutsOut():
		s.out = hold("input and output", in, out)
		op.In, op.Out = s.out.buffer, s.out.buffer
	case p.cutsIn():
		at, after := sum(p.sent[rank][:rank])*p.dtype.Size(), slices.Clone(in)
		copy(after[at:], out)
		s.out = hold("input around the output", in, after)
		op.In, op.Out = s.out.buffer, s.out.buffer.Section(at, len(out))
	default:
		at, before := sum(received[:rank])*p.dtype.Size(), noise(w.rng, len(out))
		copy(before[at:], in)
		s.out = hold("output around the input", before, out)
		op.In, op.Out = s.out.buffer.Section(at, len(in)), s.out.buffer
	}
	s.verify = func() (err error) {
		for _, check := range checks {
			err = errors.Join(err, check())
		}
		return err
	}
	return s
}

// run has every rank go through steps independently, with nothing in between
// to keep the ranks together, and then checks the results.
func (w *world) run(steps ...step) {
	w.t.Helper()
	w.must(func(rank int) error { return w.runOn(rank, steps...) })
}

func (w *world) runOn(rank int, steps ...step) error {
	if w.device != nil {
		return w.pipeline(rank, steps)
	}
	for _, s := range steps {
		if err := w.do(rank, s.shares[rank].op); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	for _, s := range steps {
		if err := s.shares[rank].verify(); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

// sum prepares an all-reduce of about so many bytes.
func (w *world) sum(bytes int) step {
	return w.prepare(collective{kind: backends.AllReduce, dtype: backends.Float64, op: backends.Sum, count: bytes / 8})
}

// prepareSparse gives each rank up to most rows, some of them repeated.
func (w *world) prepareSparse(dtype backends.DType, width, most int) step {
	w.seq++
	s := step{name: fmt.Sprintf("sparse_all_reduce #%d of up to %d rows of %d %v", w.seq, most, width, dtype)}
	var wantRows []int64
	var want []byte
	for range w.size() {
		rows := make([]int64, pick(w.rng, 0, most, w.rng.IntN(most+1)))
		for i := range rows {
			rows[i] = w.rng.Int64N(int64(most)) << pick(w.rng, 0, 0, 0, 33)
		}
		values := elements(w.rng, dtype, len(rows)*width, 0)
		ownRows, ownSums := sumRows(dtype, width, rows, values)
		wantRows, want = append(wantRows, ownRows...), append(want, ownSums...)

		in := w.place(w.anyLayout(0), dtype, values)
		sparse := &backends.Sparse{Width: width, Rows: slices.Clone(rows)}
		op := &backends.Op{
			Kind: backends.SparseAllReduce, DType: dtype, Reduce: backends.Sum, Seq: w.seq, In: in.buffer, Sparse: sparse,
		}
		s.shares = append(s.shares, share{op: op, tensors: []*tensor{in}, verify: func() error {
			switch {
			case !slices.Equal(sparse.Rows, rows):
				return errors.New("the input's rows were changed")
			case !slices.Equal(sparse.SumRows, wantRows):
				return fmt.Errorf("got rows %v, want %v", sparse.SumRows, wantRows)
			case len(want) > 0 && sparse.Sum.DType() != dtype:
				return fmt.Errorf("the sum is of %v", sparse.Sum.DType())
			}
			got := make([]byte, sparse.Sum.Size())
			sparse.Sum.Load(got, 0)
			return errors.Join(compare(dtype, true, want, got), in.holds(false, values))
		}})
	}
	wantRows, want = sumRows(dtype, width, wantRows, want)
	return s
}

func (w *world) anyLayout(int) layout { return layout(w.rng.IntN(int(layouts))) }
func (w *world) anyPlace(int) bool    { return w.rng.IntN(2) == 0 }

// pipeline launches all of a rank's steps before it waits for any.
func (w *world) pipeline(rank int, steps []step) (first error) {
	note := func(s step, err error) {
		if first == nil && err != nil {
			first = fmt.Errorf("%s: %w", s.name, err)
		}
	}
	launched := make([]backends.Execution, len(steps))
	for i := 0; i < len(steps) && first == nil; i++ {
		op := steps[i].shares[rank].op
		if e, err := w.launch(rank, op); err == nil {
			launched[i] = e
		} else if !errors.Is(err, backends.ErrUnsupported) || !w.device.mayRefuse(op) {
			note(steps[i], err)
			w.comms[rank].Abort(first)
		}
	}
	for i, e := range launched {
		if e != nil {
			note(steps[i], w.drive(e))
		}
	}
	for i, e := range launched {
		if e != nil && first == nil {
			note(steps[i], steps[i].shares[rank].verify())
		}
	}
	return first
}

// launch puts op on a stream.
func (w *world) launch(rank int, op *backends.Op) (backends.DeviceExecution, error) {
	started, err := w.comms[rank].Start(op)
	if err != nil {
		return nil, err
	}
	e := started.(backends.DeviceExecution)
	launched, err := e.Launch(hang)
	if !launched && err == nil {
		_, awaited := e.Awaited()
		err = fmt.Errorf("the launch hangs, waiting for %s", awaited)
	}
	return e, err
}

func (d *Device) mayRefuse(op *backends.Op) bool {
	return op.Kind == backends.SparseAllReduce || d.Unsupported != nil && d.Unsupported(op)
}
