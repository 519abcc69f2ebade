// Package parts cuts a checked operation's buffers into the ranks' parts. Nil counts mean equal ones.
package parts

import "lccl/backends"

// Count returns the number of elements in rank's part of b.
func Count(b backends.Buffer, counts []int, rank, size int) int {
	if counts == nil {
		return b.Len() / size
	}
	return counts[rank]
}

// Of returns rank's part of b.
func Of(b backends.Buffer, counts []int, rank, size int) backends.Buffer {
	if counts == nil {
		return b.Section(rank*(b.Size()/size), b.Size()/size)
	}
	before, width := 0, b.DType().Size()
	for _, count := range counts[:rank] {
		before += count
	}
	return b.Section(before*width, counts[rank]*width)
}

// Tangled reports whether op's input overlaps its output in any way but in place.
func Tangled(op *backends.Op, rank, size int) bool {
	if op.In == op.Out && op.InCounts == nil && op.OutCounts == nil || !op.In.Overlaps(op.Out) {
		return false
	}
	switch traits := op.Kind.Traits(); {
	case traits.In.Parts && traits.Out.Parts:
		return true
	case traits.In.Parts:
		return !Of(op.In, op.InCounts, rank, size).Equal(op.Out)
	case traits.Out.Parts:
		return !Of(op.Out, op.OutCounts, rank, size).Equal(op.In)
	}
	return !op.In.Equal(op.Out)
}
