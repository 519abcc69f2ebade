package tcp

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"

	"lccl/backends"
)

// A rank watches another through a control connection, which it makes and then only reads.
// That is the one source of proof that a rank on another host has ended:
//
//   - A live rank never closes the connection without a goodbye, so a clean end of the stream
//     is its kernel's word that the process is gone. A firewall can refuse a call, reset a
//     connection or drop its packets, but none of those ends a stream cleanly.
//   - The stream is ordered, so the watcher has by then read all that the rank announced.
//
// Both depend on the watcher never writing. A process that dies with unread input resets the
// connection instead of ending it, and a write can consume a reset, which then reads as a clean end.

// A fate is what a watcher knows of a rank.
type fate uint8

const (
	unwatched fate = iota
	calling
	watched
	left // in good order
	died
	cutOff // it may be alive
	absent // it did not answer when its turn to be watched came, most likely because it had left
)

// watchInTurn watches the first of ranks, and each time that one leaves, the next.
func (n *Node) watchInTurn(ranks []int) {
	for i, peer := range ranks {
		n.mu.Lock()
		skip := i > 0 && n.fates[peer] == left
		if !skip {
			n.fates[peer] = calling
		}
		n.mu.Unlock()
		if !skip && !n.watch(peer, i == 0) {
			return
		}
	}
}

// watch follows peer to its end, and reports whether that has done the clique no harm.
// A peer that is required cannot have left, as the clique is still being connected.
func (n *Node) watch(peer int, required bool) (harmless bool) {
	s, err := n.call(n.ctx, peer, control)
	if err == nil {
		err = during(n.ctx, s.conn, func() error { return n.hear(peer, s) })
		s.close()
	}
	u, _ := errors.AsType[*unreachable](err)
	outcome, welcomed := cutOff, n.fateOf(peer) == watched
	switch {
	case n.ctx.Err() != nil:
		return false
	case err == nil:
		outcome = left
	case welcomed && errors.Is(err, io.EOF):
		outcome = died
		n.handler.Failed(backends.Faultf(backends.ErrDied, []int{peer}, "rank %d died", peer))
	case welcomed:
		n.handler.Failed(n.cutOff(peer, err))
	case !required && (u == nil || !u.exhausted):
		outcome = absent
	case n.awaitVerdict():
		n.handler.Failed(n.cannotReach(peer, err))
	}
	n.mu.Lock()
	n.fates[peer] = outcome
	n.mu.Unlock()
	n.handler.Changed(Messages) // a receive from any rank may have no one left to wait for
	return outcome == left || outcome == absent
}

// hear acts on peer's notices. It returns nil after a goodbye.
func (n *Node) hear(peer int, s *session) error {
	for {
		kind, body, err := readNotice(s)
		if err != nil {
			return err
		}
		switch kind {
		case failure:
			n.Report(body)
			n.handler.Reported(body)
		case superseded:
			n.Supersede()
		default:
			if n.note(peer, kind, body); kind == goodbye {
				return nil
			}
		}
	}
}

func (n *Node) note(peer int, kind byte, body []byte) {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case kind == welcome:
		n.fates[peer] = watched
	case kind == leftOut:
		n.leftOutBy[peer] = true
	case kind == goodbye && len(body) == 4:
		// Those ranks need not be called, which takes long if their hosts have gone too.
		for i := range int(min(binary.LittleEndian.Uint32(body), uint32(n.Size))) {
			if rank := (peer + 1 + i) % n.Size; n.fates[rank] == unwatched || n.fates[rank] == absent {
				n.fates[rank] = left
			}
		}
	}
}

// awaitVerdict gives the news of a failure time to come, and reports whether the node is still there.
func (n *Node) awaitVerdict() bool {
	select {
	case <-n.ctx.Done():
		return false
	case <-time.After(verdictTime):
		return true
	}
}

func (n *Node) fateOf(peer int) fate {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.fates[peer]
}

// Unwatched returns the ranks that this one is to watch, and has not reached yet.
func (n *Node) Unwatched() (ranks []int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, list := range n.watchLists {
		if n.fates[list[0]] == calling {
			ranks = append(ranks, list[0])
		}
	}
	slices.Sort(ranks)
	return ranks
}

// Watches reports whether the control connection from peer is open, and so would tell of its end.
func (n *Node) Watches(peer int) bool { return n.fateOf(peer) == watched }

// HasLeft reports whether peer is known to have left in good order.
func (n *Node) HasLeft(peer int) bool { return n.fateOf(peer) == left }

// Gone reports whether there is proof that peer has died or left, and had not called LeaveOut on this rank.
func (n *Node) Gone(peer int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return (n.fates[peer] == left || n.fates[peer] == died) && !n.leftOutBy[peer]
}
