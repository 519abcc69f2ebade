package gpu

import (
	"cmp"
	"slices"

	"lccl/backends"
	"lccl/internal/cuda"
	"lccl/internal/parts"
)

// A flattener gives an engine one run of memory for a buffer that has several, or for an
// input that overlaps its output. Its scratch memory lasts only while the stream needs it.
type flattener struct {
	stream cuda.Stream
	// allocate is the caller's allocator, if it has given one. What comes from there is not among scratch.
	allocate func(size int) (uintptr, error)
	scratch  []cuda.Pointer
	outputs  []flattened
	err      error
}

type flattened struct {
	buffer backends.Buffer
	flat   cuda.Pointer
}

// spanOf returns b's memory, if that is one run.
func spanOf(b backends.Buffer) (s Span, ok bool) {
	for address, size := range b.Runs() {
		if s.Size == 0 {
			s.Pointer = cuda.Pointer(address)
		} else if s.Pointer.Add(s.Size) != cuda.Pointer(address) {
			return Span{}, false
		}
		s.Size += size
	}
	return s, true
}

// lend is [Op.Borrow].
func (f *flattener) lend(size int) (cuda.Pointer, error) {
	if f.allocate != nil {
		address, err := f.allocate(size)
		return cuda.Pointer(address), err
	}
	p, err := f.stream.Alloc(size)
	if err == nil {
		f.scratch = append(f.scratch, p)
	}
	return p, err
}

func (f *flattener) borrow(size int) (s Span) {
	if f.err == nil {
		s.Pointer, f.err = f.lend(size)
	}
	return Span{s.Pointer, size}
}

// copyOf returns scratch memory into which the stream copies b.
func (f *flattener) copyOf(b backends.Buffer) Span {
	s := f.borrow(b.Size())
	at := s.Pointer
	for address, size := range b.Runs() {
		if f.err == nil {
			f.err = f.stream.Copy(at, cuda.Pointer(address), size)
		}
		at = at.Add(size)
	}
	return s
}

func (f *flattener) input(b backends.Buffer) Span {
	if s, ok := spanOf(b); ok {
		return s
	}
	return f.copyOf(b)
}

func (f *flattener) output(b backends.Buffer) Span {
	s, ok := spanOf(b)
	if !ok {
		s = f.borrow(b.Size())
		f.outputs = append(f.outputs, flattened{b, s.Pointer})
	}
	return s
}

// copyOutputs puts the outputs in their places, once the operation is on the stream. Its error is f's.
func (f *flattener) copyOutputs() {
	for _, out := range f.outputs {
		at := out.flat
		for address, size := range out.buffer.Runs() {
			if f.err == nil {
				f.err = f.stream.Copy(cuda.Pointer(address), at, size)
			}
			at = at.Add(size)
		}
	}
}

// finish gives back the scratch memory.
func (f *flattener) finish() error {
	for _, p := range f.scratch {
		f.err = cmp.Or(f.err, f.stream.Free(p))
	}
	f.outputs, f.scratch = nil, nil
	return f.err
}

// translate sets to to the device's form of op, for an engine of members, of which self is one.
func (f *flattener) translate(to *Op, op *backends.Op, self int, members []int) error {
	*to = Op{
		Kind: op.Kind, DType: op.DType, Reduce: op.Reduce, Factor: op.Factor, Seq: op.Seq, Shape: op.Shape,
		Peer: op.Peer, Stream: f.stream, Timeout: cmp.Or(op.Launch.Timeout, defaultTimeout), Access: op.Access,
		Deterministic: op.Launch.Deterministic, Borrow: f.lend,
	}
	switch {
	case op.Kind.IsCollective():
		rank, _ := slices.BinarySearch(members, self)
		f.translateCollective(to, op, rank, len(members))
	case op.Access != nil:
		to.In, to.Out = f.input(op.In), f.output(op.Out)
	default:
		to.Kind, to.Peer = backends.Batch, 0
		for _, m := range messagesOf(op) {
			message := Message{IsSend: m.Kind == backends.Send}
			if message.Peer, _ = slices.BinarySearch(members, m.Peer); message.IsSend {
				message.Span = f.input(m.In)
			} else {
				message.Span = f.output(m.Out)
			}
			to.Messages = append(to.Messages, message)
		}
	}
	return f.err
}

func (f *flattener) translateCollective(to *Op, op *backends.Op, rank, size int) {
	kind, isRoot := op.Kind, op.Peer == rank
	inByPart := kind == backends.AllToAll || kind == backends.Scatter && isRoot
	outByPart := kind == backends.AllToAll || kind == backends.Gather && isRoot
	// An engine's all_to_all has no form in place.
	tangled := parts.Tangled(op, rank, size) || kind == backends.AllToAll && op.In.Overlaps(op.Out)

	switch {
	case tangled && inByPart:
		to.InParts = cut(f.copyOf(op.In), op.In, op.InCounts, size)
	case tangled:
		to.In = f.copyOf(op.In)
	case inByPart:
		to.InParts = eachPart(op.In, op.InCounts, size, f.input)
	default:
		to.In = f.input(op.In)
	}

	switch _, flat := spanOf(op.Out); {
	case outByPart:
		to.OutParts = eachPart(op.Out, op.OutCounts, size, f.output)
	case !flat && !inByPart && op.In.Equal(op.Out):
		to.Out = to.In
		if kind != backends.Broadcast || !isRoot {
			f.outputs = append(f.outputs, flattened{op.Out, to.Out.Pointer})
		}
	default:
		to.Out = f.output(op.Out)
	}

	switch kind {
	case backends.AllGather:
		to.OutParts = cut(to.Out, op.Out, op.OutCounts, size)
	case backends.ReduceScatter:
		to.InParts = cut(to.In, op.In, op.InCounts, size)
	case backends.Gather:
		to.InParts = make([]Span, size)
		to.InParts[op.Peer] = to.In
		if !isRoot {
			to.OutParts = make([]Span, size)
		}
	case backends.Scatter:
		to.OutParts = make([]Span, size)
		to.OutParts[op.Peer] = to.Out
		if !isRoot {
			to.InParts = make([]Span, size)
		}
	default:
	}
}

// cut returns the parts of flat, which holds the elements of b.
func cut(flat Span, b backends.Buffer, counts []int, size int) []Span {
	spans, at := make([]Span, size), flat.Pointer
	for r := range spans {
		spans[r] = Span{at, parts.Count(b, counts, r, size) * b.DType().Size()}
		at = at.Add(spans[r].Size)
	}
	return spans
}

func eachPart(b backends.Buffer, counts []int, size int, flatten func(backends.Buffer) Span) []Span {
	spans, at := make([]Span, size), 0
	for r := range spans {
		spans[r] = flatten(b.Section(at, parts.Count(b, counts, r, size)*b.DType().Size()))
		at += spans[r].Size
	}
	return spans
}
