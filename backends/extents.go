package backends

import "iter"

// Extents yields the addresses of the first byte, and of the one after the last, of each piece of
// memory that b has. Strided elements count as covering the gaps between them.
func (b Buffer) Extents() iter.Seq2[uintptr, uintptr] {
	return func(yield func(start, end uintptr) bool) {
		for _, p := range b.appendPieces(nil, 0) {
			if !yield(uintptr(p.base), p.end()) {
				return
			}
		}
	}
}
