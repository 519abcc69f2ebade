package p2p

import (
	"fmt"
	"slices"

	"lccl/backends"
)

// A message is an eager frame that has been read whole, or an offer.
type message struct {
	header
	from    *peer
	payload []byte
}

// post matches a receive with the oldest message that suits it, or else queues it.
func (m *Matcher) post(t *transfer) error {
	tag := t.op.Tag
	msg := takeFirst(m.arrived, tag, func(msg *message) bool {
		return m.held[tag] == 0 && (t.peer == nil || t.peer == msg.from)
	})
	if msg != nil {
		return t.deliver(msg)
	}
	m.posted[tag] = append(m.posted[tag], t)
	if t.peer == nil {
		m.wildcards++
	}
	return nil
}

// claim removes and returns the oldest receive that suits a message, or nil.
func (m *Matcher) claim(from *peer, tag int) *transfer {
	if m.held[tag] > 0 {
		return nil
	}
	t := takeFirst(m.posted, tag, func(t *transfer) bool { return t.peer == nil || t.peer == from })
	if t != nil && t.peer == nil {
		m.wildcards--
	}
	return t
}

// arrive matches a message with a receive, or else keeps it.
func (m *Matcher) arrive(msg *message) error {
	if t := m.claim(msg.from, msg.tag); t != nil {
		return t.deliver(msg)
	}
	m.arrived[msg.tag] = append(m.arrived[msg.tag], msg)
	return nil
}

func takeFirst[T any](queues map[int][]*T, tag int, suits func(*T) bool) *T {
	queue := queues[tag]
	i := slices.IndexFunc(queue, suits)
	if i < 0 {
		return nil
	}
	found := queue[i]
	copy(queue[1:], queue[:i])
	if pop(&queue); len(queue) == 0 {
		delete(queues, tag)
	} else {
		queues[tag] = queue
	}
	return found
}

func pop[T any](queue *[]*T) *T {
	first := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return first
}

// pair binds a receive to the message that h announces, if they agree.
func (t *transfer) pair(from *peer, h header) error {
	if t.peer == nil {
		t.attach(from)
	}
	t.op.Peer, t.id = from.rank, h.id
	if h.dtype == t.op.DType && h.size == t.op.Out.Size() {
		return nil
	}
	return backends.Faultf(backends.ErrMismatch, []int{from.rank},
		"rank %d sent %d %v with tag %d, rank %d expected %d %v",
		from.rank, h.size/h.dtype.Size(), h.dtype, h.tag, t.matcher.rank, t.op.Out.Len(), t.op.DType)
}

func (t *transfer) deliver(msg *message) error {
	if err := t.pair(msg.from, msg.header); err != nil {
		return err
	}
	if msg.kind == offer {
		msg.from.ungranted = append(msg.from.ungranted, t)
		return nil
	}
	t.op.Out.Store(msg.payload, 0)
	t.consumeEager()
	return nil
}

// consumeEager ends a receive whose eager message is in its buffer.
func (t *transfer) consumeEager() {
	t.peer.owed += t.op.Out.Size() + eagerOverhead
	t.finish(nil)
}

func describeWait(who, verb string, tag int) string {
	return fmt.Sprintf("%s to %s a message with tag %d", who, verb, tag)
}
