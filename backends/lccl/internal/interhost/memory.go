package interhost

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/interhost/plan"
)

// bytes returns the memory of r, which is not in one of the caller's areas.
func (s *segment) bytes(r plan.Range) []byte {
	area := s.staging.memory
	switch r.Area {
	case plan.Inbox:
		area = s.inbox.memory
	case plan.Ours:
		area = s.of.ours[:]
	case plan.Balance:
		area = s.of.balance[:]
	case plan.Token:
		area = s.of.token[:]
	case plan.Lengths:
		area = s.of.lengths
	}
	return area[r.Offset:][:r.Size]
}

// section returns the memory of r. Unless that is the caller's, which has a dtype, its elements are of dtype.
func (s *segment) section(r plan.Range, dtype backends.DType) backends.Buffer {
	switch r.Area {
	case plan.In:
		return s.of.op.In.Section(r.Offset, r.Size)
	case plan.Out:
		return s.of.op.Out.Section(r.Offset, r.Size)
	default:
		b, _ := backends.Bytes(s.bytes(r), dtype) // a range is of whole elements
		return b
	}
}

// buffer is section for a span.
func (s *segment) buffer(span plan.Span, dtype backends.DType) backends.Buffer {
	switch len(span) {
	case 0:
		if dtype == 0 {
			return backends.Buffer{}
		}
		return s.section(plan.Range{Area: plan.Ours}, dtype)
	case 1:
		return s.section(span[0], dtype)
	}
	sections := make([]backends.Buffer, len(span))
	for i, r := range span {
		sections[i] = s.section(r, dtype)
	}
	b, _ := backends.Join(sections...) // they have one dtype, and a total that fits
	return b
}

// residual returns the elements of r, or nil if it is empty.
func (s *segment) residual(r plan.Range) []float32 {
	if r.Size == 0 {
		return nil
	}
	return s.of.op.Residual[backends.Float32.Count(r.Offset):][:backends.Float32.Count(r.Size)]
}
