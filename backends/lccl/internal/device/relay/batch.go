package relay

import (
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/internal/cuda"
)

// A batch moves its messages side by side, with one command for each piece.
//
// A peer may have put the same messages in several batches, in any order, so no
// order of pieces that is fixed beforehand is free of deadlock. Instead each command
// takes whichever piece is ready. Each channel has cells of its own, and a command waits
// for nothing once it is ordered, so a channel depends only on its other end.
type batch struct {
	channels []*channel
	own      []move // the messages from this rank to itself
	timeout  time.Duration
}

// A channel is the messages in one direction between this rank and another.
//
// Its chunks pass through two stages in order: the device and then the host if it
// sends, the other way round if it receives. Chunk i is in the channel's cell i%depth
// from the start of its first stage to the end of its second.
type channel struct {
	peer   int
	isSend bool
	cells  [depth]cuda.Pinned
	chunks []chunk

	// Commands have been ordered for, and done for, so many chunks; the host has passed on so many.
	ordered, carried, passed int
	tickets                  [depth]uint64

	transfer backends.Execution // the host's, for the next chunk to be passed
	header   [1]int64
}

// A chunk is a piece of a message, or the header that precedes the pieces. A header gives the
// whole size, so the two ends cut the message alike, or else find out before a byte is delivered.
type chunk struct {
	gpu.Span
	isHeader bool
}

func (e *engine) planBatch(op *gpu.Op) *batch {
	b := &batch{timeout: op.Timeout}
	var ownSends, ownRecvs []gpu.Span
	for _, m := range op.Messages {
		switch {
		case m.Peer != e.rank:
			l := b.channel(e, m)
			l.chunks = append(l.chunks, chunk{m.Span, true})
			for k := range gpu.Pieces(e.cuts.cell, m.Span) {
				l.chunks = append(l.chunks, chunk{Span: m.Piece(e.cuts.cell, k)})
			}
		case m.IsSend:
			ownSends = append(ownSends, m.Span)
		default:
			ownRecvs = append(ownRecvs, m.Span)
		}
	}
	for i, send := range ownSends {
		b.own = append(b.own, move{ownRecvs[i].Pointer, send.Pointer, send.Size})
	}
	return b
}

// channel returns the channel that m belongs to.
func (b *batch) channel(e *engine, m gpu.Message) *channel {
	if i := slices.IndexFunc(b.channels, func(l *channel) bool { return l.peer == m.Peer && l.isSend == m.IsSend }); i >= 0 {
		return b.channels[i]
	}
	l, areas := &channel{peer: m.Peer, isSend: m.IsSend}, e.copier.inbound
	if m.IsSend {
		areas = e.copier.outbound
	}
	for i, area := range areas {
		l.cells[i] = area.Section(m.Peer*e.cuts.cell, e.cuts.cell)
	}
	b.channels = append(b.channels, l)
	return l
}

func (b *batch) patience() time.Duration { return b.timeout }

func (b *batch) commands() int {
	count := len(b.own) + 1
	for _, l := range b.channels {
		for _, p := range l.chunks {
			if !p.isHeader {
				count++
			}
		}
	}
	return count
}

func (b *batch) run(e *engine) error {
	// The last operation's commands may still be reading the inbound areas.
	if err := e.copier.await(e.copier.nextTicket() - 1); err != nil {
		return err
	}
	for _, m := range b.own {
		if err := e.copier.order(m); err != nil {
			return err
		}
	}
	for idle := (backoff{}); len(b.channels) > 0; {
		moved, err := b.step(e)
		switch {
		case err != nil:
			return err
		case moved:
			idle = backoff{}
		default:
			if err := b.pause(e, &idle); err != nil {
				return err
			}
		}
	}
	// This one copies nothing. It holds the stream until the last piece has been sent.
	return e.copier.order()
}

// step does what needs no waiting, and reports whether that was anything.
func (b *batch) step(e *engine) (moved bool, err error) {
	for _, l := range b.channels {
		before := l.progress()
		if err := l.stepOnDevice(e.copier); err != nil {
			return false, err
		}
		if err := l.stepOnHost(e, 0); err != nil {
			return false, err
		}
		moved = moved || l.progress() != before
	}
	b.channels = slices.DeleteFunc(b.channels, func(l *channel) bool { return min(l.ordered, l.passed) == len(l.chunks) })
	return moved, e.err()
}

// pause waits within a transfer if there is one, since that moves all the others too.
func (b *batch) pause(e *engine, idle *backoff) error {
	i := slices.IndexFunc(b.channels, func(l *channel) bool { return l.transfer != nil })
	if patience := idle.next(); i >= 0 && patience > 0 {
		if err := e.overdue(b.channels[i].transfer, idle.start, b.timeout); err != nil {
			return err
		}
		return b.channels[i].stepOnHost(e, patience)
	}
	idle.pause()
	return nil
}

func (l *channel) progress() int { return l.ordered + l.carried + l.passed }

func (l *channel) stepOnDevice(c *copier) error {
	limit := l.passed
	if l.isSend {
		limit = min(l.passed+depth, len(l.chunks))
	}
	for ; l.ordered < limit; l.ordered++ {
		p, cell := l.chunks[l.ordered], l.cells[l.ordered%depth]
		if p.isHeader {
			continue
		}
		m := move{p.Pointer, cell.Pointer, p.Size}
		if l.isSend {
			m.to, m.from = m.from, m.to
		}
		l.tickets[l.ordered%depth] = c.nextTicket()
		if err := c.order(m); err != nil {
			return err
		}
	}
	for l.carried < l.ordered && (l.chunks[l.carried].isHeader || c.isDone(l.tickets[l.carried%depth])) {
		l.carried++
	}
	return nil
}

func (l *channel) stepOnHost(e *engine, patience time.Duration) (err error) {
	limit := l.carried
	if !l.isSend {
		limit = min(l.carried+depth, len(l.chunks))
	}
	if l.passed == limit {
		return nil
	}
	p := l.chunks[l.passed]
	if l.transfer == nil {
		if l.transfer, err = e.host.Start(l.transferOf(p)); err != nil {
			return err
		}
	}
	if done, err := l.transfer.Advance(patience); !done || err != nil {
		return err
	}
	if p.isHeader && l.header[0] != int64(p.Size) {
		return backends.Faultf(backends.ErrMismatch, []int{l.peer},
			"rank %d sent %d bytes, rank %d expected %d", l.peer, l.header[0], e.rank, p.Size)
	}
	l.transfer = nil
	l.passed++
	return nil
}

// transferOf returns the host's operation for p, which is the next chunk to be passed.
func (l *channel) transferOf(p chunk) *backends.Op {
	var b backends.Buffer
	if p.isHeader {
		l.header[0] = int64(p.Size)
		b = backends.Slice(l.header[:])
	} else {
		b = backends.Slice(l.cells[l.passed%depth].Bytes[:p.Size])
	}
	op := &backends.Op{Kind: backends.Recv, DType: b.DType(), Peer: l.peer, Out: b, Unattended: true}
	if l.isSend {
		op.Kind, op.In, op.Out = backends.Send, b, backends.Buffer{}
	}
	return op
}
