package stream

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport"
)

// A Conn is a Link that can end.
type Conn interface {
	Link
	// Ended reports whether the peer has left. What it wrote before may still be readable.
	Ended() bool
}

// Queues has the buffers that are posted on a rank's streams. It is the part of a
// [transport.Endpoint] that every transport of byte streams needs.
type Queues struct {
	// Open returns a stream's connection. It is called once for each.
	Open func(peer int, tag transport.Tag) Conn

	all  map[int]*queue // by peer and tag
	busy []*queue       // those with something posted
	// ended is set when a Transfer is done, until TakeEnded.
	ended bool
}

type posting struct {
	buffer   backends.Buffer
	transfer *transport.Transfer
	end      uint64 // in the stream, of a send that has been written
}

// A queue has the buffers that are posted on one connection, in both directions.
type queue struct {
	peer     int
	conn     Conn
	borrower Borrower // conn, if it is one
	// lent has the sends that have been written, but are still borrowed.
	sends, lent, receives []posting
	written               uint64
	writer                Writer
	reader                Reader
	// writing counts the sends that the writer has, and reading is set if the reader has the first receive.
	writing int
	reading bool
}

func (q *queue) idle() bool { return len(q.sends)+len(q.lent)+len(q.receives) == 0 }

func (q *queue) postings() []posting { return slices.Concat(q.lent, q.sends, q.receives) }

// drop lets go of all that is posted.
func (q *queue) drop() {
	if q.borrower != nil {
		q.borrower.ReturnAll()
	}
	*q = queue{peer: q.peer, conn: q.conn, borrower: q.borrower}
}

// Send implements [transport.Endpoint].
func (qs *Queues) Send(peer int, tag transport.Tag, data backends.Buffer, t *transport.Transfer) {
	if data.Size() > 0 {
		q := qs.post(peer, tag, t)
		q.sends = append(q.sends, posting{buffer: data, transfer: t})
	}
}

// Recv implements [transport.Endpoint].
func (qs *Queues) Recv(peer int, tag transport.Tag, into backends.Buffer, t *transport.Transfer) {
	if into.Size() > 0 {
		q := qs.post(peer, tag, t)
		q.receives = append(q.receives, posting{buffer: into, transfer: t})
	}
}

// post returns the queue on which the caller is about to post a buffer of t.
func (qs *Queues) post(peer int, tag transport.Tag, t *transport.Transfer) *queue {
	key := peer*transport.Tags + int(tag)
	q := qs.all[key]
	if q == nil {
		if qs.all == nil {
			qs.all = map[int]*queue{}
		}
		q = &queue{peer: peer, conn: qs.Open(peer, tag)}
		q.borrower, _ = q.conn.(Borrower)
		qs.all[key] = q
	}
	if q.idle() {
		qs.busy = append(qs.busy, q)
	}
	t.Pending++
	return q
}

// Cancel implements [transport.Endpoint].
func (qs *Queues) Cancel() {
	for _, q := range qs.busy {
		q.drop()
	}
	qs.busy, qs.ended = nil, false
}

// TakeEnded reports whether a Transfer has become done since the last call.
func (qs *Queues) TakeEnded() (ended bool) {
	ended, qs.ended = qs.ended, false
	return ended
}

// Pump takes a step on each connection that has something posted, and reports whether anything came of that.
func (qs *Queues) Pump() (moved bool) {
	qs.busy = slices.DeleteFunc(qs.busy, func(q *queue) bool {
		moved = qs.step(q) || moved
		return q.idle()
	})
	return moved
}

// Busy yields each connection that has something posted.
func (qs *Queues) Busy(yield func(Conn) bool) {
	for _, q := range qs.busy {
		if !yield(q.conn) {
			return
		}
	}
}

// Awaited implements [transport.Endpoint].
func (qs *Queues) Awaited(t *transport.Transfer) (peers []int) {
	isOfT := func(p posting) bool { return p.transfer == t }
	for _, q := range qs.busy {
		if slices.ContainsFunc(q.postings(), isOfT) {
			peers = append(peers, q.peer)
		}
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

// step makes at most one write and one read, so that each direction keeps the other's peer busy.
func (qs *Queues) step(q *queue) (moved bool) {
	left := q.conn.Ended() // looked at first but acted on last: a rank may write, then leave
	wrote, err := qs.write(q)
	read := 0
	if err == nil {
		read, err = qs.read(q)
	}
	// While bytes move, acknowledgements may yet spare the copying.
	moved = qs.reclaim(q, wrote+read == 0, left) || wrote+read > 0
	if err == nil && left && !moved {
		err = &transport.LeftError{Peer: q.peer}
	}
	if err == nil {
		return moved
	}
	for _, p := range q.postings() {
		p.transfer.Err = err
	}
	q.drop()
	qs.ended = true
	return true
}

// reclaim ends the sends that are no longer borrowed, and reports whether there were any.
// A peer that has left may have had all of them, but will acknowledge no more.
func (qs *Queues) reclaim(q *queue, hurry, left bool) (ended bool) {
	borrowed := 0
	if q.borrower != nil {
		if left {
			q.borrower.ReturnAll()
		}
		borrowed = q.borrower.Borrowed(hurry)
	}
	for ; len(q.lent) > 0 && q.lent[0].end+uint64(borrowed) <= q.written; ended = true {
		qs.finish(&q.lent)
	}
	return ended
}

// maxHeader is the largest send that goes out in one write with the next, as a fingerprint does with its payload.
const maxHeader = 64

func (qs *Queues) write(q *queue) (int, error) {
	if len(q.sends) == 0 {
		return 0, nil
	}
	if q.writing == 0 {
		if header := q.sends[0].buffer.Flat(); header != nil && len(header) <= maxHeader && len(q.sends) > 1 {
			q.writer.Reset(header, q.sends[1].buffer)
			q.writing = 2
		} else {
			q.writer.Reset(nil, q.sends[0].buffer)
			q.writing = 1
		}
	}
	n, err := q.writer.Step(q.conn, q.borrower)
	q.written += uint64(n)
	// A header's Transfer must not wait for a payload that its peer may never take.
	if q.writing == 2 && q.writer.HeaderDone() {
		qs.finish(&q.sends)
		q.writing--
	}
	if q.writer.Done() {
		q.sends[0].end = q.written
		q.lent, q.sends = append(q.lent, q.sends[0]), slices.Delete(q.sends, 0, 1)
		q.writer.Reset(nil, backends.Buffer{})
		q.writing = 0
	}
	return n, err
}

func (qs *Queues) read(q *queue) (int, error) {
	if len(q.receives) == 0 {
		return 0, nil
	}
	if !q.reading {
		q.reader.Reset(q.receives[0].buffer)
	}
	n, err := q.reader.Step(q.conn)
	if q.reading = !q.reader.Done(); !q.reading {
		q.reader.Reset(backends.Buffer{})
		q.receives[0].transfer.Last = q.peer
		wasHeader := q.receives[0].buffer.Size() <= maxHeader
		if qs.finish(&q.receives); wasHeader && err == nil { // its payload has most likely come with it
			more, err := qs.read(q)
			return n + more, err
		}
	}
	return n, err
}

// finish ends the first of postings.
func (qs *Queues) finish(postings *[]posting) {
	t := (*postings)[0].transfer
	*postings = slices.Delete(*postings, 0, 1)
	t.Pending--
	qs.ended = qs.ended || t.Pending == 0
}
