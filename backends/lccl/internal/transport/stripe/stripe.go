package stripe

import (
	"encoding/binary"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/stream"
)

// Most is the most stripes that a Stream has.
const Most = 16

const (
	headerSize = 4
	// frameSize is small enough to spread a medium operation, and large enough for system calls not to matter.
	frameSize = 64 << 10
	// loneFrameSize is for a stream that has only one stripe.
	loneFrameSize = 1 << 20
)

// A Conn is one stripe.
type Conn interface {
	stream.Conn
	// Connected reports whether the peer is there yet.
	Connected() bool
	// Unsent returns how many of the bytes written have yet to be put on the wire.
	Unsent() int
	Stats() Stats
}

// Stats are what the sending end knows of a connection.
type Stats struct {
	// Acknowledged counts bytes, and Busy is the time for which some were waiting to be.
	Acknowledged uint64
	Busy         time.Duration
	// RoundTrip is the recent one, and LeastRoundTrip that of an empty network.
	RoundTrip, LeastRoundTrip time.Duration
}

// A Stream is a [stream.Conn] over stripes.
type Stream struct {
	peer    int
	open    func(stripe int) Conn
	stripes [Most]Conn
	width   width

	out, in direction
	// head is what is left to write of the frame's header and the caller's, in headMemory.
	head, headMemory []byte
	headerLeft       int // the part of head that is the frame's
	inHeader         [headerSize]byte
	inHeaderRead     int
}

// A direction is the frame that is being written, or read.
type direction struct {
	stripe, next int
	left         int // bytes of the frame after its header
}

// New returns a Stream that sends on at most that many stripes. Open starts to connect one, and is called once for each.
func New(peer, most int, open func(stripe int) Conn) *Stream {
	s := &Stream{peer: peer, open: open, width: newWidth(min(most, Most))}
	s.stripe(0)
	return s
}

func (s *Stream) stripe(number int) Conn {
	if s.stripes[number] == nil {
		s.stripes[number] = s.open(number)
	}
	return s.stripes[number]
}

// Current returns the stripes for which a Read and a Write that have moved nothing are waiting.
func (s *Stream) Current() (in, out Conn) { return s.stripes[s.in.stripe], s.stripes[s.out.stripe] }

// Ended implements [stream.Conn].
func (s *Stream) Ended() bool {
	in, out := s.Current()
	return in.Ended() || out.Ended()
}

// Write implements [stream.Link]. The header is short, and what it does not take must come first in the next call.
func (s *Stream) Write(header, payload []byte) (int, error) {
	if s.out.left == 0 {
		s.beginFrame(len(header) + len(payload))
		s.headMemory = binary.LittleEndian.AppendUint32(s.headMemory[:0], uint32(s.out.next<<24|s.out.left))
		s.headMemory = append(s.headMemory, header...)
		s.head, s.headerLeft = s.headMemory, headerSize
	}
	payload = payload[:min(len(payload), s.out.left-(len(s.head)-s.headerLeft))]
	n, err := s.stripes[s.out.stripe].Write(s.head, payload)
	s.head = s.head[min(n, len(s.head)):]
	ours := min(n, s.headerLeft)
	s.headerLeft -= ours
	if s.out.left -= n - ours; s.out.left == 0 {
		s.out.stripe = s.out.next
	}
	if n > 0 && n == ours && err == nil { // the caller takes 0 to mean that the stripe is full
		return s.Write(header, payload)
	}
	return n - ours, err
}

// beginFrame starts the next frame, of at most size bytes.
func (s *Stream) beginFrame(size int) {
	if size < frameSize/2 { // not worth a system call to choose
		s.out.left = size
		return
	}
	count := s.width.review(s.stripe)
	if s.out.left, s.out.next = min(size, loneFrameSize), 0; count > 1 {
		// A short rest goes along, or it would take a stripe's whole turn.
		if size >= frameSize*3/2 {
			s.out.left = frameSize
		}
		s.out.next = s.emptiest(count)
	}
}

// emptiest returns which of the first count stripes has the least to send, once it has the current frame.
// So each gets frames as fast as it delivers them. Those that have nothing take turns.
func (s *Stream) emptiest(count int) (best int) {
	least := -1
	for i := 1; i <= count && least != 0; i++ {
		stripe := (s.out.stripe + i) % count
		unsent := s.stripes[stripe].Unsent()
		if stripe == s.out.stripe {
			unsent += s.out.left
		}
		if least < 0 || unsent < least {
			best, least = stripe, unsent
		}
	}
	return best
}

// Read implements [stream.Link].
func (s *Stream) Read(dst []byte) (int, error) {
	conn := s.stripes[s.in.stripe]
	for s.in.left == 0 {
		n, err := conn.Read(s.inHeader[s.inHeaderRead:])
		if n == 0 || err != nil {
			return 0, err
		}
		if s.inHeaderRead += n; s.inHeaderRead < headerSize {
			continue
		}
		word := int(binary.LittleEndian.Uint32(s.inHeader[:]))
		left, next := word&(1<<24-1), word>>24
		if s.inHeaderRead = 0; left == 0 || next >= Most {
			return 0, backends.Faultf(backends.ErrMismatch, []int{s.peer},
				"rank %d broke the protocol: it sent a frame of %d bytes, to be followed on stripe %d", s.peer, left, next)
		}
		s.in.left, s.in.next = left, next
	}
	n, err := conn.Read(dst[:min(len(dst), s.in.left)])
	if s.in.left -= n; s.in.left == 0 {
		s.in.stripe = s.in.next
		s.stripe(s.in.stripe)
	}
	return n, err
}
