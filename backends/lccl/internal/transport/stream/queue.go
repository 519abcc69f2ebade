package stream

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport"
)

// Queues has the buffers that are posted on a rank's links. It is the part of a
// [transport.Endpoint] that every transport of byte streams needs.
type Queues struct {
	// Open returns the link to peer. It is called once for each.
	Open func(peer int) Link

	peers map[int]*queue
	busy  []*queue // those with something posted
}

// Send implements [transport.Endpoint].
func (qs *Queues) Send(peer int, data backends.Buffer) {
	if data.Size() > 0 {
		q := qs.post(peer)
		q.sends = append(q.sends, data)
	}
}

// Recv implements [transport.Endpoint].
func (qs *Queues) Recv(peer int, into backends.Buffer, t *transport.Transfer) {
	if into.Size() > 0 {
		q := qs.post(peer)
		q.receives = append(q.receives, receive{into, t})
		t.Add(1)
	}
}

// post returns peer's queue, on which the caller is about to post.
func (qs *Queues) post(peer int) *queue {
	q := qs.peers[peer]
	if q == nil {
		if qs.peers == nil {
			qs.peers = map[int]*queue{}
		}
		q = &queue{peer: peer, link: qs.Open(peer)}
		qs.peers[peer] = q
	}
	if q.idle() {
		qs.busy = append(qs.busy, q)
	}
	return q
}

// Done reports whether t is, or all that was posted is.
func (qs *Queues) Done(t *transport.Transfer) bool { return len(qs.busy) == 0 || t.Done() }

// Pump takes a step on each link that has something posted, and reports whether any bytes moved.
func (qs *Queues) Pump() (moved bool) {
	qs.busy = slices.DeleteFunc(qs.busy, func(q *queue) bool {
		moved = q.step() || moved
		return q.idle()
	})
	return moved
}

// Busy yields each peer that has something posted, with its link, the longest busy first.
func (qs *Queues) Busy(yield func(peer int, link Link) bool) {
	for _, q := range qs.busy {
		if !yield(q.peer, q.link) {
			return
		}
	}
}

// Awaited implements [transport.Endpoint].
func (qs *Queues) Awaited() (peers []int) {
	for peer := range qs.Busy {
		peers = append(peers, peer)
	}
	slices.Sort(peers)
	return peers
}

// A queue has the buffers that are posted on one link, in both directions.
type queue struct {
	peer     int
	link     Link
	sends    []backends.Buffer
	receives []receive
	writer   Writer
	reader   Reader
	// receiving is set while the first receive is under way.
	receiving bool
}

type receive struct {
	buffer   backends.Buffer
	transfer *transport.Transfer
}

func (q *queue) idle() bool { return len(q.sends) == 0 && q.writer.Done() && len(q.receives) == 0 }

// step makes at most one write and one read, so that each direction keeps the other's peer busy.
// It reports whether any bytes moved. The link reports its own trouble in some other way.
func (q *queue) step() (moved bool) {
	if q.writer.Done() && len(q.sends) > 0 {
		q.startWriting()
	}
	if !q.writer.Done() {
		n, _ := q.writer.Step(q.link)
		if moved = n > 0; q.writer.Done() {
			q.writer.Reset(nil, backends.Buffer{})
		}
	}
	if len(q.receives) > 0 {
		if !q.receiving {
			q.reader.Reset(q.receives[0].buffer)
		}
		n, _ := q.reader.Step(q.link)
		if q.receiving = !q.reader.Done(); !q.receiving {
			q.reader.Reset(backends.Buffer{})
			dequeue(&q.receives).transfer.Add(-1)
		}
		moved = moved || n > 0
	}
	return moved
}

// maxHeader is the largest send that goes out in one write with the next, as a fingerprint does with its payload.
const maxHeader = 64

func (q *queue) startWriting() {
	first := dequeue(&q.sends)
	if header := first.Flat(); header != nil && len(header) <= maxHeader && len(q.sends) > 0 {
		q.writer.Reset(header, dequeue(&q.sends))
	} else {
		q.writer.Reset(nil, first)
	}
}

func dequeue[T any](queue *[]T) T {
	first := (*queue)[0]
	*queue = slices.Delete(*queue, 0, 1)
	return first
}
