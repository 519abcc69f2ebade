package nvshmem

import "lccl/backends/internal/gpu"

// batch returns plans for messages that are to run side by side: one for all that go to a peer,
// and one for all that come from it. Sends are first, so that the plans also end if they take turns.
//
// A send is done once its last piece is in the outbox, so one of a single piece waits for no receive.
func (l *channel) batch(messages []gpu.Message) (plans []plan) {
	sends, receives := make([][]gpu.Span, len(l.mapped)), make([][]gpu.Span, len(l.mapped))
	for _, m := range messages {
		queue := &receives[m.Peer]
		if m.IsSend {
			queue = &sends[m.Peer]
		}
		if m.Peer == l.rank {
			*queue = append(*queue, m.Span)
			continue
		}
		for i := range gpu.Pieces(l.slotSize, m.Span) {
			*queue = append(*queue, m.Piece(l.slotSize, i))
		}
	}
	add := func(queue []gpu.Span, step func(*launcher, int)) {
		if len(queue) > 0 {
			plans = append(plans, plan{len(queue), step})
		}
	}
	add(sends[l.rank], func(s *launcher, i int) { s.copy(receives[l.rank][i].Pointer, sends[l.rank][i]) })
	for peer := range l.peers() {
		add(sends[peer], func(s *launcher, i int) {
			l.reclaim(s, peer)
			s.copy(l.at(l.slot(peer)), sends[peer][i])
			l.offer(s, peer)
		})
	}
	for peer := range l.peers() {
		add(receives[peer], func(s *launcher, i int) { l.take(s, peer, receives[peer][i], l.slot(l.rank), l.inboxSlot(peer)) })
	}
	return plans
}
