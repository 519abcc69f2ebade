package backends

import (
	"cmp"
	"slices"
)

// Aliased reports whether two of b's elements may be in the same memory. It is never wrong
// when it says no. It says no for all that come of slicing and permuting a tensor, and for
// lists of such views that part along one dimension, such as a matrix's columns.
func (b Buffer) Aliased() bool { return b.layout != nil && b.layout.aliased() }

func (l *layout) aliased() bool {
	pieces, ascending := l.pieces, true
	for i, p := range pieces {
		if p.grid != nil && p.grid.aliased() {
			return true
		}
		ascending = ascending && (i == 0 || pieces[i-1].end() <= uintptr(p.base))
	}
	if ascending {
		return false
	}
	pieces = slices.Clone(pieces)
	slices.SortFunc(pieces, func(p, q piece) int { return cmp.Compare(uintptr(p.base), uintptr(q.base)) })
	for i, p := range pieces {
		for _, q := range pieces[i+1:] {
			if !p.overlaps(q) {
				break // the rest start later still
			}
			if !p.avoids(q) {
				return true
			}
		}
	}
	return false
}

// aliased is false if each axis, from the narrowest stride up, steps over all that the narrower ones cover.
func (g *grid) aliased() bool {
	for i, a := range g.axes {
		covered := g.run
		for j, inner := range g.axes {
			if j != i && inner.stride <= a.stride {
				covered += (inner.length - 1) * inner.stride
			}
		}
		if a.stride < covered {
			return true
		}
	}
	return false
}

// avoids reports whether p and q, which starts no earlier and within p's extent, are known to share no byte.
func (p piece) avoids(q piece) bool {
	if p.grid == nil {
		return false
	}
	if p.grid == q.grid && p.base == q.base { // two sections of one tensor
		return p.skip+p.size <= q.skip || q.skip+q.size <= p.skip
	}
	// Fold the memory into rows as long as one of the strides. The two may then be in different columns.
	distance := int(uintptr(q.base) - uintptr(p.base))
	return slices.ContainsFunc(p.grid.axes, func(a axis) bool {
		column := distance % a.stride
		return p.columns(a.stride) <= column && q.columns(a.stride) <= a.stride-column
	})
}

// columns bounds how far p's bytes reach from its first, if whole rows of that length do not count.
func (p piece) columns(row int) int {
	if p.grid == nil {
		return p.size
	}
	reach := p.grid.run
	for _, a := range p.grid.axes {
		reach += (a.length - 1) * (a.stride % row)
	}
	return reach
}
