package p2p

import "slices"

// Any waiter may move a receive's message, so holding one takes more than not advancing it. While
// it is held, messages with its tag match no receive at all, which keeps them in their order.

// Hold implements [backends.Holder].
func (t *transfer) Hold() bool {
	m := t.matcher
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Contains(m.posted[t.op.Tag], t) {
		return false
	}
	m.held[t.op.Tag]++
	return true
}

// Release implements [backends.Holder].
func (t *transfer) Release() {
	m, tag := t.matcher, t.op.Tag
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.held[tag]--; m.held[tag] > 0 {
		return
	}
	delete(m.held, tag)
	arrived := m.arrived[tag]
	delete(m.arrived, tag)
	for _, msg := range arrived {
		if err := m.arrive(msg); err != nil {
			m.fail(err)
		}
	}
	m.network.Nudge() // the driver may have a grant to send
}
