package p2p

import (
	"fmt"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/stream"
)

// A peer is the state of the two streams between this rank and another.
type peer struct {
	matcher   *Matcher
	rank      int
	link      stream.Link
	shared    sharedLink      // link, if it is one
	borrower  stream.Borrower // likewise
	transfers int             // unfinished, in either direction

	// A send is unsent, then either written as eager, or offered, granted, written as data, and lent until the link returns it.
	unsent  list[transfer]
	offered map[uint64]*transfer
	granted list[transfer]
	lent    list[transfer]
	written uint64 // bytes
	lastID  uint64
	credit  int
	out     stream.Writer
	outHead [headerSize]byte
	writing *transfer // whose payload is in the frame being written
	// invitedTags has those whose next offer is granted already.
	invitedTags map[int]bool

	// A receive that matches an offer is ungranted, unless it has invited that, and then filling.
	ungranted  list[transfer]
	filling    map[uint64]*transfer
	lastOffer  uint64
	offers     int // the peer's, not yet granted
	charged    int // credit that the peer has spent and not had back
	owed       int // the part of that which is consumed
	in         stream.Reader
	inHead     [headerSize]byte
	inHeader   header
	midHeader  bool      // part of inHead has been read
	reading    *transfer // whose buffer the frame being read goes to
	stray      []byte    // or else, the payload of an eager message that has no receive yet
	unreadable bool      // the stream has no frame boundary to go on from

	// invitations counts those that no offer has met. With mayInvite, the first receive for inviteTag may need one.
	invitations, inviteTag int
	mayInvite              bool
}

func newPeer(m *Matcher, rank int) *peer {
	p := &peer{
		matcher: m, rank: rank, link: m.network.Link(rank),
		offered: map[uint64]*transfer{}, filling: map[uint64]*transfer{}, invitedTags: map[int]bool{}, credit: m.limits.Credit,
	}
	p.shared, _ = p.link.(sharedLink)
	p.borrower, _ = p.link.(stream.Borrower)
	p.expectHeader()
	return p
}

// isNeeded reports whether any transfer may be waiting for what the peer sends.
func (p *peer) isNeeded() bool { return p.transfers > 0 || p.matcher.wildcards > 0 }

// hasBacklog reports whether anything is waiting to be written, or returned.
func (p *peer) hasBacklog() bool {
	return p.unsent.first != nil || p.granted.first != nil || p.ungranted.first != nil || p.lent.first != nil || !p.out.Done()
}

func (p *peer) maySendEagerly(size int) bool {
	return size <= p.matcher.limits.Eager && size+eagerOverhead <= p.credit
}

func (p *peer) isBetweenFrames() bool {
	return !p.unreadable && !p.midHeader && p.reading == nil && p.stray == nil
}

// stop forgets the transfers, which have failed.
func (p *peer) stop() {
	p.unreadable = p.unreadable || p.reading != nil || len(p.filling) > 0
	p.ungranted = list[transfer]{}
	clear(p.filling)
	p.stopSending()
	if p.unreadable {
		p.expectHeader()
	}
}

func (p *peer) stopSending() {
	if p.borrower != nil {
		p.borrower.ReturnAll()
	}
	p.unsent, p.granted, p.lent, p.writing = list[transfer]{}, list[transfer]{}, list[transfer]{}, nil
	p.out.Reset(nil, backends.Buffer{})
}

// callsPerPass keeps one busy link from holding up the others.
const callsPerPass = 16

// push writes what it can, and reports whether that was anything.
func (p *peer) push() (moved bool, err error) {
	if p.matcher.failure != nil {
		return false, nil
	}
	for range callsPerPass {
		if p.out.Done() && !p.nextFrame() {
			break
		}
		t, borrower := p.writing, p.borrower
		if t != nil && t.id == 0 { // it is eager, and so small
			borrower = nil
		}
		n, err := p.out.Step(p.link, borrower)
		if err != nil {
			return moved, err
		} else if n == 0 {
			break
		}
		moved, p.written = true, p.written+uint64(n)
		if p.out.Done() && t != nil && t.moved == t.op.In.Size() {
			p.writing = nil
			if p.out.Reset(nil, backends.Buffer{}); borrower == nil {
				t.finish(nil)
			} else {
				t.lentUntil = p.written
				p.lent.push(&t.queued, t)
			}
		}
	}
	return p.borrower != nil && p.reclaim(!moved) || moved, nil
}

// reclaim ends the sends that the link no longer borrows, and reports whether there were any.
func (p *peer) reclaim(hurry bool) (ended bool) {
	if p.lent.first != nil && p.matcher.network.Left(p.rank) { // it may have had them all, but will acknowledge no more
		p.borrower.ReturnAll()
	}
	returned := p.written - uint64(p.borrower.Borrowed(hurry))
	for ; p.lent.first != nil && p.lent.oldest().lentUntil <= returned; ended = true {
		p.lent.pop().finish(nil)
	}
	return ended
}

// nextFrame chooses what to write, if there is anything.
func (p *peer) nextFrame() bool {
	h, invites := p.nextInvitation()
	p.writing = nil
	switch {
	case invites:
	case p.ungranted.first != nil:
		t := p.ungranted.pop()
		p.awaitData(t)
		h = header{kind: grant, id: t.id}
	case p.unsent.first != nil && len(p.offered) < maxOffers:
		t := p.unsent.pop()
		h = header{dtype: t.op.DType, tag: t.op.Tag, size: t.op.In.Size()}
		if p.maySendEagerly(h.size) {
			p.credit -= h.size + eagerOverhead
			h.kind, p.writing = eager, t
		} else {
			p.lastID++
			h.kind, h.id, t.id = offer, p.lastID, p.lastID
			if p.offered[t.id] = t; p.invitedTags[h.tag] {
				delete(p.invitedTags, h.tag)
				p.noteGranted(t)
			}
		}
	case p.granted.first != nil:
		t := p.granted.oldest()
		h = header{kind: data, id: t.id, size: min(t.op.In.Size()-t.moved, p.matcher.limits.Frame)}
		if p.writing = t; t.moved+h.size == t.op.In.Size() {
			p.granted.pop()
		}
	default:
		return false
	}
	// Credit needs no frame of its own: a sender without any makes an offer, and the grant carries it.
	h.credit, p.charged, p.owed = uint32(p.owed), p.charged-p.owed, 0
	h.encode(&p.outHead)
	var payload backends.Buffer
	if t := p.writing; t != nil {
		payload = t.op.In.Section(t.moved, h.size)
		t.moved += h.size
	}
	p.out.Reset(p.outHead[:], payload)
	return true
}

// pull reads what it can, and reports whether that was anything.
func (p *peer) pull() (moved bool, err error) {
	if p.unreadable {
		return false, nil
	}
	for range callsPerPass {
		if p.isPaused() {
			break
		}
		if n, err := p.in.Step(p.link); n == 0 || err != nil {
			return moved, err
		}
		moved, p.midHeader = true, p.reading == nil && p.stray == nil
		// An empty payload is done as soon as its header is.
		for p.in.Done() {
			if p.reading == nil && p.stray == nil {
				err = p.beginFrame()
			} else {
				err = p.endFrame()
			}
			if err != nil {
				p.unreadable = true
				return moved, err
			}
		}
		if !p.isNeeded() {
			break // what follows is better left for its own receive to read in place
		}
	}
	return moved, nil
}

func (p *peer) expectHeader() {
	if p.reading != nil && p.shared != nil {
		p.shared.SetUncached(false)
	}
	p.reading, p.stray, p.midHeader = nil, nil, false
	p.in.Reset(backends.Slice(p.inHead[:]))
}

func (p *peer) beginFrame() error {
	m := p.matcher
	h, err := decodeHeader(&p.inHead)
	if err != nil {
		return p.violation(err.Error())
	}
	if p.credit += int(h.credit); p.credit > m.limits.Credit {
		return p.violation("more credit than it was given")
	}
	p.inHeader = h
	p.expectHeader()
	switch h.kind {
	case eager:
		return p.beginEager(h)
	case offer:
		if p.offers++; p.offers > maxOffers {
			return p.violation("too many offers")
		}
		p.lastOffer = h.id
		if t := p.claimInvited(h.tag); t != nil {
			return t.deliver(p, h, nil)
		}
		return m.arrive(p, h, nil)
	case invitation:
		return p.acceptInvitation(h)
	case grant:
		t := p.offered[h.id]
		if t == nil {
			return p.violation("a grant for nothing")
		}
		p.noteGranted(t)
	case data:
		t := p.filling[h.id]
		if t == nil {
			return p.violation("data that was not granted")
		}
		if h.size > t.op.Out.Size()-t.moved || h.size%t.op.DType.Size() != 0 {
			return p.violation("data that does not fit its grant")
		}
		p.readInto(t, h.size)
	}
	return nil
}

func (p *peer) beginEager(h header) error {
	m := p.matcher
	if p.charged += min(h.size, m.limits.Credit) + eagerOverhead; p.charged > m.limits.Credit {
		return p.violation(fmt.Sprintf("%d bytes without credit", h.size))
	}
	t := m.claim(p, h.tag)
	if t == nil {
		p.stray = make([]byte, h.size)
		p.in.Reset(backends.Slice(p.stray))
		return nil
	}
	if err := t.pair(p, h); err != nil {
		return err
	}
	p.readInto(t, h.size)
	return nil
}

func (p *peer) readInto(t *transfer, size int) {
	if p.reading = t; p.shared != nil {
		p.shared.SetUncached(t.op.Out.Size() >= p.matcher.limits.Uncached && t.op.Out.Contiguous())
	}
	p.in.Reset(t.op.Out.Section(t.moved, size))
	t.moved += size
}

func (p *peer) endFrame() error {
	t, stray := p.reading, p.stray
	p.expectHeader()
	switch {
	case stray != nil: // its receive may have started since its header came
		return p.matcher.arrive(p, p.inHeader, stray)
	case p.inHeader.kind == eager:
		t.consumeEager()
	case t.moved == t.op.Out.Size():
		delete(p.filling, t.id)
		t.finish(nil)
	}
	return nil
}

// isPaused reports whether the next bytes on the link are for a receive that is held.
func (p *peer) isPaused() bool { return p.reading != nil && p.reading.holds > 0 }
