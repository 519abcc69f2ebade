package tcp

import (
	"context"
	"encoding/binary"
	"slices"
	"time"
)

// addWatcher takes over a control connection that peer has made.
func (n *Node) addWatcher(peer int, s *session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.report != nil {
		s.tell(failure, n.report)
	}
	if n.superseded {
		s.tell(superseded, nil)
	}
	if n.leavesOut[peer] {
		s.tell(leftOut, nil)
	}
	if n.ctx.Err() != nil {
		s.tell(goodbye, nil)
		s.close()
		return
	}
	s.tell(welcome, nil)
	n.watchers[s] = peer
	n.running.Go(func() { n.keepWatcher(s) })
}

// keepWatcher holds s open until the watcher hangs up, which it does when it has read the goodbye.
func (n *Node) keepWatcher(s *session) {
	defer context.AfterFunc(n.ctx, func() { _ = s.conn.SetReadDeadline(time.Now().Add(lingerTime)) })()
	for err := error(nil); err == nil; {
		_, err = s.conn.Read(make([]byte, 1))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.watchers, s)
	s.close()
}

// tellWatchers sends a notice on every control connection. The caller holds mu.
func (n *Node) tellWatchers(kind byte, body []byte) {
	for s := range n.watchers {
		s.tell(kind, body)
	}
}

// Report spreads a failure to every rank, unless one has passed through here already.
func (n *Node) Report(report []byte) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.report == nil && n.ctx.Err() == nil {
		n.report = slices.Clone(report)
		n.tellWatchers(failure, report)
	}
}

// LeaveOut tells ranks that this one may go on without them, so that they never count it as Gone.
func (n *Node) LeaveOut(ranks []int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for s, peer := range n.watchers {
		if !n.leavesOut[peer] && slices.Contains(ranks, peer) {
			s.tell(leftOut, nil)
		}
	}
	for _, peer := range ranks {
		n.leavesOut[peer] = true
	}
}

// Supersede spreads the news that some of the ranks have gone on together in another clique.
func (n *Node) Supersede() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.superseded && n.ctx.Err() == nil {
		n.superseded = true
		n.tellWatchers(superseded, nil)
	}
}

// Superseded reports whether the news of a Supersede has come.
func (n *Node) Superseded() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.superseded
}

// sayGoodbye tells the watchers that this rank is leaving. The caller holds mu.
func (n *Node) sayGoodbye() {
	// A rank that leaves out only some does so after a failure, which it reports first. So with no
	// report, a rank that is Gone for this one is so for all.
	count := 0
	for ; n.report == nil && count < n.Size-1; count++ {
		if rank := (n.Rank + 1 + count) % n.Size; n.fates[rank] != left || n.leftOutBy[rank] {
			break
		}
	}
	n.tellWatchers(goodbye, binary.LittleEndian.AppendUint32(nil, uint32(count)))
}
