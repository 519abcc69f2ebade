package backends

import (
	"iter"
	"math"
	"slices"
	"sort"
	"unsafe"
)

// A Buffer is a sequence of elements in memory that it does not own: the host's,
// unless it comes from [DeviceMemory]. The elements may lie side by side, at
// strides, or in several places; backends address them by their byte offset in
// the sequence. The zero Buffer is empty and has no dtype.
type Buffer struct {
	base   unsafe.Pointer // the elements, if layout is nil
	size   int
	layout *layout
	elements
}

// elements is one field of a Buffer, as the compiler keeps a struct of more than four out of registers.
type elements struct {
	dtype  DType
	device bool
}

// A layout lists the non-empty pieces of a buffer that is not one run of memory.
type layout struct{ pieces []piece }

// A piece is bytes [start, start+size) of a buffer.
type piece struct {
	base        unsafe.Pointer
	start, size int
	grid        *grid // nil if the bytes are side by side
	skip        int   // bytes of the grid that come before this piece
}

// Element is any Go type that has a [DType].
type Element interface {
	bool | int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 |
		float32 | float64 | complex64 | complex128
}

// Slice returns the buffer that shares s's memory.
func Slice[T Element](s []T) Buffer {
	dtype := dtypeOf[T]()
	return Buffer{base: unsafe.Pointer(unsafe.SliceData(s)), size: len(s) * dtype.Size(), elements: elements{dtype: dtype}}
}

func dtypeOf[T Element]() DType {
	switch any((*T)(nil)).(type) {
	case *bool:
		return Bool
	case *int8:
		return Int8
	case *uint8:
		return Uint8
	case *int16:
		return Int16
	case *uint16:
		return Uint16
	case *int32:
		return Int32
	case *uint32:
		return Uint32
	case *int64:
		return Int64
	case *uint64:
		return Uint64
	case *float32:
		return Float32
	case *float64:
		return Float64
	case *complex64:
		return Complex64
	default:
		return Complex128
	}
}

// Bytes returns the buffer whose elements are stored in data, at any alignment.
// It serves the dtypes that Go has no type for.
func Bytes(data []byte, dtype DType) (Buffer, error) {
	switch width := dtype.Size(); {
	case width == 0:
		return Buffer{}, invalidf("unknown %v", dtype)
	case len(data)&(width-1) != 0:
		return Buffer{}, invalidf("%d bytes are not a whole number of %v", len(data), dtype)
	}
	return Buffer{base: unsafe.Pointer(unsafe.SliceData(data)), size: len(data), elements: elements{dtype: dtype}}, nil
}

// Join returns the elements of all buffers, one buffer after another.
func Join(buffers ...Buffer) (Buffer, error) {
	var joined Buffer
	pieces := make([]piece, 0, len(buffers))
	for _, b := range buffers {
		if b.dtype != buffers[0].dtype {
			return Buffer{}, invalidf("mixed dtypes: %v and %v", buffers[0].dtype, b.dtype)
		}
		if b.device != buffers[0].device {
			return Buffer{}, invalidf("mixed devices: some tensors are in host memory, and some on a GPU")
		}
		if b.size > math.MaxInt-joined.size {
			return Buffer{}, invalidf("the tensors' total size overflows")
		}
		pieces = b.appendPieces(pieces, joined.size)
		joined.size += b.size
		joined.dtype, joined.device = b.dtype, b.device
	}
	return joined.madeOf(pieces), nil
}

func (b Buffer) appendPieces(pieces []piece, start int) []piece {
	if b.layout == nil {
		if b.size == 0 {
			return pieces
		}
		return append(pieces, piece{base: b.base, start: start, size: b.size})
	}
	for _, p := range b.layout.pieces {
		p.start += start
		pieces = append(pieces, p)
	}
	return pieces
}

func (b Buffer) madeOf(pieces []piece) Buffer {
	if len(pieces) == 1 && pieces[0].grid == nil {
		b.base = pieces[0].base
	} else if len(pieces) > 0 {
		b.layout = &layout{pieces}
	}
	return b
}

// DType returns the type of the elements.
func (b Buffer) DType() DType { return b.dtype }

// Size returns the number of bytes in the elements.
func (b Buffer) Size() int { return b.size }

// Len returns the number of elements.
func (b Buffer) Len() int { return b.dtype.Count(b.size) }

// Contiguous reports whether the elements lie side by side, on the host or on a device.
func (b Buffer) Contiguous() bool { return b.layout == nil }

// Section returns bytes [offset, offset+n) as a buffer of their own. Here and
// below, offset and n are multiples of the element size, and within the buffer.
func (b Buffer) Section(offset, n int) Buffer {
	b.checkRange(offset, n)
	section := Buffer{size: n, elements: b.elements}
	if n == 0 {
		return section
	}
	if run := b.Window(offset, n); run != nil {
		section.base = unsafe.Pointer(unsafe.SliceData(run))
		return section
	}
	var pieces []piece
	for i, done := b.layout.find(offset), 0; done < n; i++ {
		p := b.layout.pieces[i].from(offset + done)
		p.start, p.size = done, min(p.size, n-done)
		pieces = append(pieces, p)
		done += p.size
	}
	return section.madeOf(pieces)
}

// Window returns the memory of bytes [offset, offset+n) if they lie side by
// side, and otherwise nil. Backends use it to avoid a copy.
func (b Buffer) Window(offset, n int) []byte {
	if b.layout == nil {
		return unsafe.Slice((*byte)(b.base), b.size)[offset : offset+n]
	}
	b.checkRange(offset, n)
	if n == 0 {
		return nil
	}
	p := b.layout.pieces[b.layout.find(offset)].from(offset)
	if p.grid != nil || p.size < n {
		return nil
	}
	return unsafe.Slice((*byte)(p.base), n)
}

// Flat is the [Buffer.Window] of all the bytes.
func (b Buffer) Flat() []byte {
	if b.layout != nil || b.device {
		return nil
	}
	return unsafe.Slice((*byte)(b.base), b.size)
}

// Load fills dst with the bytes that start at offset.
func (b Buffer) Load(dst []byte, offset int) {
	if b.layout == nil {
		copy(dst, b.Window(offset, len(dst)))
		return
	}
	b.transfer(dst, offset, false)
}

// Store copies src over the bytes that start at offset.
func (b Buffer) Store(src []byte, offset int) {
	if b.layout == nil {
		copy(b.Window(offset, len(src)), src)
		return
	}
	b.transfer(src, offset, true)
}

func (b Buffer) transfer(flat []byte, offset int, store bool) {
	b.checkRange(offset, len(flat))
	for i := b.layout.find(offset); len(flat) > 0; i++ {
		p := b.layout.pieces[i].from(offset)
		n := min(p.size, len(flat))
		if p.grid != nil {
			p.grid.transfer(p.base, p.skip, flat[:n], store)
		} else {
			copyEither(unsafe.Slice((*byte)(p.base), n), flat[:n], store)
		}
		flat, offset = flat[n:], offset+n
	}
}

// checkRange turns a backend's slip into a panic, as slicing would, instead of a wild access.
func (b Buffer) checkRange(offset, n int) {
	if offset < 0 || n < 0 || n > b.size-offset {
		panic("backends: range outside the buffer")
	}
}

// find returns the index of the piece that holds offset.
func (l *layout) find(offset int) int {
	return sort.Search(len(l.pieces), func(i int) bool { return l.pieces[i].start > offset }) - 1
}

// from returns what is left of p at the buffer's offset.
func (p piece) from(offset int) piece {
	cut := offset - p.start
	p.start, p.size = offset, p.size-cut
	if p.grid != nil {
		p.skip += cut
	} else {
		p.base = unsafe.Add(p.base, cut)
	}
	return p
}

// Equal reports whether b and other are the same elements in the same memory, described alike.
func (b Buffer) Equal(other Buffer) bool {
	if b.layout == nil || other.layout == nil {
		return b == other
	}
	return b.dtype == other.dtype && slices.EqualFunc(b.layout.pieces, other.layout.pieces, piece.equal)
}

func (p piece) equal(q piece) bool {
	if p.grid != nil && q.grid != nil && p.grid.run == q.grid.run && slices.Equal(p.grid.axes, q.grid.axes) {
		q.grid = p.grid
	}
	return p == q
}

// Overlaps reports whether b and other may share memory. Strided elements count
// as covering the gaps between them.
func (b Buffer) Overlaps(other Buffer) bool {
	if b.layout == nil && other.layout == nil {
		return b.size > 0 && other.size > 0 &&
			piece{base: b.base, size: b.size}.overlaps(piece{base: other.base, size: other.size})
	}
	theirs := other.appendPieces(nil, 0)
	return slices.ContainsFunc(b.appendPieces(nil, 0), func(p piece) bool {
		return slices.ContainsFunc(theirs, p.overlaps)
	})
}

func (p piece) overlaps(q piece) bool { return uintptr(p.base) < q.end() && uintptr(q.base) < p.end() }

func (p piece) end() uintptr {
	if p.grid != nil {
		return uintptr(p.base) + uintptr(p.grid.extent)
	}
	return uintptr(p.base) + uintptr(p.size)
}

// Runs yields the address and size of each run of b's memory, in order.
// Strided elements are one run, which covers the gaps between them.
func (b Buffer) Runs() iter.Seq2[uintptr, int] {
	return func(yield func(uintptr, int) bool) {
		if b.layout == nil {
			_ = b.size > 0 && yield(uintptr(b.base), b.size)
			return
		}
		for _, p := range b.layout.pieces {
			if !yield(uintptr(p.base), int(p.end()-uintptr(p.base))) {
				return
			}
		}
	}
}

// Writable reports whether b can be an output. An expanded view, whose stride
// of 0 makes elements share memory, can only be read.
func (b Buffer) Writable() bool {
	return b.layout == nil ||
		!slices.ContainsFunc(b.layout.pieces, func(p piece) bool { return p.grid != nil && p.grid.repeats() })
}
