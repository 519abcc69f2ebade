package ofi

import (
	"slices"
)

// maxSending bounds a stream's sends that the provider has, so that a stopped peer cannot fill its queue.
// maxKept bounds the messages that wait for the peer's report.
const maxSending, maxKept = 16, 64

// A Stream is an ordered stream of bytes to and from one rank. It is a [stream.Conn] and a [stream.Borrower].
// Its calls return no errors: those reach the Node's Handler.
type Stream struct {
	node    *Node
	Peer    int
	Channel Channel

	// The rest is guarded by the Node's lock.
	written uint64
	// kept has the messages with a payload, oldest first, until they have both completed and been reported.
	kept []*buffer
	// keptRoom is the size of their buffers, and sending counts the messages that the provider has.
	keptRoom, sending int
	// heard is the peer's latest report, and told is the latest that it was sent.
	heard, told report
	// asks is set if the next message is to ask for a report.
	asks bool
	// asked is how much had been written when a flush last asked.
	asked uint64
	// With isAsked, the peer wants a report once all before answer has come.
	isAsked bool
	answer  uint64
	// listed is set while the stream is among the Node's that are owing.
	listed bool
	stall
	inbox
}

// A message is what a buffer for sending holds.
type message struct {
	stream *Stream
	// Its payload is the stream's bytes from offset to end: first copied of them in the buffer, and then lent.
	offset, end uint64
	copied      int
	lent        []byte
	// posted is set while the provider has it, and due if it is to be posted again.
	posted, due bool
	// awaited is set if its writer waits for it.
	awaited bool
}

// hasRoom reports whether the stream may have another message with a payload.
func (s *Stream) hasRoom() bool { return len(s.kept) < maxKept && s.keptRoom < s.node.Window }

// send posts a new message, and returns its buffer if the provider has taken it.
func (s *Stream) send(head, payload, lent []byte) *buffer {
	n, copied := s.node, len(head)+len(payload)
	if n.stopped || n.broken[s.Peer] || s.sending == maxSending {
		return nil
	}
	b, err := n.takeBuffer(copied)
	if err != nil {
		n.stop(err)
		return nil
	}
	copy(b.Data[headerSize+copy(b.Data[headerSize:], head):], payload)
	b.message = message{stream: s, offset: s.written, end: s.written + uint64(copied+len(lent)), copied: copied, lent: lent}
	// Reports mostly come with the peer's own messages. One is asked for only if the writer is about to need it.
	hasPayload := b.end > b.offset
	if !s.post(b, hasPayload && (lent != nil || len(s.kept) >= maxKept/2 || s.keptRoom >= n.Window/2)) {
		b.free()
		return nil
	}
	if s.written = b.end; hasPayload {
		s.kept, s.keptRoom = append(s.kept, b), s.keptRoom+len(b.Data)-headerSize
	}
	return b
}

// post hands b to the provider, with the latest report, and reports whether it was taken.
func (s *Stream) post(b *buffer, asks bool) bool {
	n, isLatest := s.node, b.end >= s.written
	h := header{from: n.Rank, channel: s.Channel, asks: asks || s.asks && isLatest, offset: b.offset, report: s.state}
	h.encode(b.Data, &n.Key)
	if !n.took(s.Peer, n.provider.Send(n.addresses[s.Peer], b.Buffer, headerSize+b.copied, b.lent)) {
		return false
	}
	b.posted, b.due = true, false
	s.sending++
	if s.told = s.state; isLatest { // a question behind an older message would not cover those that follow it
		s.asks = false
	}
	if s.canAnswer() {
		s.isAsked = false
	}
	return true
}

// sent ends the provider's use of b.
func (s *Stream) sent(b *buffer, err error) {
	if b.posted, s.sending = false, s.sending-1; err != nil {
		s.node.noteError(s.Peer, err)
	}
	if b.end == b.offset {
		b.free()
	} else {
		s.discard(s.hasArrived)
	}
}

func (s *Stream) hasArrived(b *buffer) bool { return b.end <= s.heard.received }

// discard frees the kept messages that are unneeded, unless the provider has them.
func (s *Stream) discard(isUnneeded func(*buffer) bool) {
	s.kept = slices.DeleteFunc(s.kept, func(b *buffer) bool {
		if b.posted || !isUnneeded(b) {
			return false
		}
		s.keptRoom -= len(b.Data) - headerSize
		b.free()
		return true
	})
}

// pay posts what the peer needs although nothing is being written, and reports whether that was all.
func (s *Stream) pay() bool {
	for i := 0; s.resending && i < len(s.kept); i++ {
		if b := s.kept[i]; b.due && (s.sending == maxSending || !s.post(b, true)) {
			return false
		}
	}
	s.resending = false
	hasMadeRoom := s.state.read-s.told.read >= uint64(s.node.Window+1)/2
	if hasMadeRoom || s.asks || s.canAnswer() {
		return s.send(nil, nil, nil) != nil
	}
	return true
}

// canAnswer reports whether the peer wants a report, and all has come that it has asked about.
func (s *Stream) canAnswer() bool { return s.isAsked && s.answer <= s.state.received }

// settle sends what the stream owes, now or at a later poll.
func (s *Stream) settle() {
	if !s.listed && !s.node.stopped && !s.pay() {
		s.listed, s.node.owing = true, append(s.node.owing, s)
	}
}
