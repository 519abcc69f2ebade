package plan

// An Area is some memory that steps address.
type Area uint8

// The areas.
const (
	// In, Out and Residual are the caller's.
	In Area = iota
	Out
	Residual
	// Ours is this rank's header, and Balance its [Plan.Balance].
	Ours
	Balance
	// Token is a byte whose value means nothing.
	Token
	// Lengths has 8 bytes for the part that this rank sends to each rank, and then for what each sends to it.
	Lengths
	// Staging and Inbox are a segment's own scratch memory. It has the first
	// throughout, and the second from the start of Receive to the end of Combine.
	Staging
	Inbox

	// Areas is how many there are.
	Areas
)

// A Range is bytes [Offset, Offset+Size) of an area.
type Range struct {
	Area         Area
	Offset, Size int
}

// window returns as much of bytes [offset, offset+size) of r as it has.
func (r Range) window(offset, size int) Range {
	offset = min(offset, r.Size)
	return Range{r.Area, r.Offset + offset, min(size, r.Size-offset)}
}

// A Span is the bytes of its ranges, one after another.
type Span []Range

// spanOf leaves out empty ranges, and makes one of those that adjoin.
func spanOf(ranges ...Range) (s Span) {
	for _, r := range ranges {
		last := len(s) - 1
		switch {
		case r.Size == 0:
		case last >= 0 && s[last].Area == r.Area && s[last].Offset+s[last].Size == r.Offset:
			s[last].Size += r.Size
		default:
			s = append(s, r)
		}
	}
	return s
}

// Size returns the bytes in s.
func (s Span) Size() (size int) {
	for _, r := range s {
		size += r.Size
	}
	return size
}
