package plan_test

import (
	"fmt"
	"slices"
	"sort"
)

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

// An encoded block is a scale of 4 bytes, and a byte for each of 256 elements.
func encodedSize(bytes int) int { return bytes/width + 4*((bytes/width+255)/256) }

// quantize encodes c, which is part of one value. It gives no value unless that starts with a block.
func (s symbols) quantize(c content) content {
	if len(c) != 1 || c[0].value == 0 || c[0].offset%(256*width) != 0 {
		return content{{size: encodedSize(c.size())}}
	}
	return content{{s.of("encoded", c[0].value), encodedSize(c[0].offset), encodedSize(c[0].size)}}
}

// dequantize returns the size bytes that are the sum of what operands encode.
func (s symbols) dequantize(operands []content, size int) content {
	sum := s.reduce(operands)
	if len(sum) != 1 || sum[0].value == 0 || sum[0].size != encodedSize(size) {
		return content{{size: size}}
	}
	return content{{s.of("decoded", sum[0].value), sum[0].offset / 260 * 256 * width, size}}
}
