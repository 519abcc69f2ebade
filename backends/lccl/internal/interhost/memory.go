package interhost

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/kernels"
	"lccl/internal/scratch"
)

// memory has the areas that a plan's steps address.
type memory struct {
	in, out      backends.Buffer
	ours, theirs [fingerprint.Size]byte
	balance      [8]byte
	scratch      [plan.Areas][]byte
	sources      [][]byte // of a reduction
}

// reserve grows the scratch areas to sizes. What they held must be out of use.
func (m *memory) reserve(sizes *[plan.Areas]int) (err error) {
	for area, size := range sizes {
		if size > len(m.scratch[area]) {
			scratch.Release(m.scratch[area])
			if m.scratch[area], err = scratch.Take[byte](size); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *memory) release() {
	for _, area := range m.scratch {
		scratch.Release(area)
	}
	*m = memory{}
}

// section returns the memory of r. Unless that is the caller's, which has a dtype, its elements are of dtype.
func (m *memory) section(r plan.Range, dtype backends.DType) backends.Buffer {
	area := m.scratch[r.Area]
	switch r.Area {
	case plan.In:
		return m.in.Section(r.Offset, r.Size)
	case plan.Out:
		return m.out.Section(r.Offset, r.Size)
	case plan.Ours:
		area = m.ours[:]
	case plan.Theirs:
		area = m.theirs[:]
	case plan.Balance:
		area = m.balance[:]
	default:
	}
	b, _ := backends.Bytes(area[r.Offset:][:r.Size], dtype) // a range is of whole elements
	return b
}

// buffer is section for a span.
func (m *memory) buffer(s plan.Span, dtype backends.DType) backends.Buffer {
	switch len(s) {
	case 0:
		if dtype == 0 {
			return backends.Buffer{}
		}
		return m.section(plan.Range{Area: plan.Ours}, dtype)
	case 1:
		return m.section(s[0], dtype)
	}
	sections := make([]backends.Buffer, len(s))
	for i, r := range s {
		sections[i] = m.section(r, dtype)
	}
	b, _ := backends.Join(sections...) // they have one dtype, and a total that fits
	return b
}

// reduce takes a Reduce step. Only one of its sources can be the caller's memory, and so strided.
func (m *memory) reduce(step *plan.Step, weights []float64) {
	spare := m.scratch[plan.Inbox][step.Spare.Offset:][:step.Spare.Size]
	m.sources = m.sources[:0]
	for _, r := range step.From {
		source := m.section(r, step.DType)
		flat := source.Flat()
		if flat == nil {
			flat = spare
			source.Load(flat, 0)
		}
		m.sources = append(m.sources, flat)
	}
	kernel, to := kernels.For(step.DType, step.Op), m.section(step.To[0], step.DType)
	if flat := to.Flat(); flat != nil {
		kernel(flat, nil, m.sources, weights)
	} else {
		kernel(spare, nil, m.sources, weights)
		to.Store(spare, 0)
	}
	clear(m.sources)
}

// copyBuffer copies src to dst, which is the same memory or apart from it.
func copyBuffer(dst, src backends.Buffer) {
	if dst.Equal(src) {
		return
	}
	if run := src.Flat(); run != nil {
		dst.Store(run, 0)
		return
	}
	if run := dst.Flat(); run != nil {
		src.Load(run, 0)
		return
	}
	var piece [16 << 10]byte
	for offset := 0; offset < src.Size(); offset += len(piece) {
		n := min(len(piece), src.Size()-offset)
		src.Load(piece[:n], offset)
		dst.Store(piece[:n], offset)
	}
}
