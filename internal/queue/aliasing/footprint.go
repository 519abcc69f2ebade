package aliasing

import (
	"cmp"
	"slices"

	"lccl/backends"
)

// A Footprint is the memory that a collective uses. It has addresses and no
// pointers, so it can outlive the operation without keeping its buffers.
type Footprint struct {
	written, used spans // used includes written
	IsBroadcast   bool
}

// spans are ranges of addresses, sorted by their starts. They may overlap each other.
type spans []span

type span struct{ start, end uintptr }

// FootprintOf returns that of rank's op.
func FootprintOf(op *backends.Op, rank int) *Footprint {
	out, residual, isBroadcast := op.Out, backends.Slice(op.Residual), op.Kind == backends.Broadcast
	if isBroadcast && op.Peer == rank {
		out = backends.Buffer{}
	}
	return &Footprint{spansOf(out, residual), spansOf(out, residual, op.In), isBroadcast}
}

func spansOf(buffers ...backends.Buffer) (s spans) {
	for _, b := range buffers {
		for start, size := range b.Runs() {
			s = append(s, span{start, start + uintptr(size)})
		}
	}
	slices.SortFunc(s, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	return s
}

func (s spans) intersect(other spans) bool {
	for len(s) > 0 && len(other) > 0 {
		switch {
		case s[0].end <= other[0].start:
			s = s[1:]
		case other[0].end <= s[0].start:
			other = other[1:]
		default:
			return true
		}
	}
	return false
}

// Conflicts reports whether one of the two collectives writes what the other uses.
func (f *Footprint) Conflicts(other *Footprint) bool {
	return f.written.intersect(other.used) || f.used.intersect(other.written)
}

// Shares reports whether the two collectives use any of the same memory.
func (f *Footprint) Shares(other *Footprint) bool { return f.used.intersect(other.used) }
