package queue

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/internal/tags"
)

// Ranks that are all leaving can wait for each other: one with a send that the other never
// receives, and that one with a collective that the first never issues. Neither would go until
// its timeout. So a rank whose work is stalled at Close asks the rank that it waits for, which
// answers once it is in Close too, whether that work can still be completed.

var (
	inquiryTag = tags.Own("close", "inquiry")
	verdictTag = tags.Own("close", "verdict")
)

// An inquiry is the kind of a stalled operation, and its tag or else its number.
type inquiry [2]int64

// exchange runs a message that is none of the program's operations, and reports whether it has
// succeeded. If stopped is set first, the backend keeps it until the group ends, which is soon.
func (q *Queue) exchange(op *backends.Op, stopped *atomic.Bool) bool {
	op.DType, op.Unattended, op.Optional = backends.Int64, true, true
	execution, err := q.comm.Start(op)
	for done := err != nil; !done; {
		if stopped.Load() {
			return false
		}
		done, err = execution.Advance(Slice / 10)
	}
	return err == nil
}

// An inquirer asks about one operation at a time.
type inquirer struct {
	queue   *Queue
	asking  atomic.Bool
	stopped atomic.Bool
	running sync.WaitGroup
}

// ask fails the group if a rank that t waits for says that it will never do its part.
func (i *inquirer) ask(t *Task, s stall) {
	q := i.queue
	isSend := s.kind == backends.Send
	if s.kind == 0 || !isSend && (!s.kind.IsCollective() || len(s.ranks) == 0) || i.asking.Swap(true) {
		return
	}
	peer, question := s.peer, inquiry{int64(s.kind), int64(s.tag)}
	if !isSend {
		peer, question[1] = s.ranks[0], int64(s.seq)
	}
	i.running.Go(func() {
		defer i.asking.Store(false)
		never := []int64{0}
		if !q.exchange(&backends.Op{Kind: backends.Send, In: backends.Slice(question[:]), Peer: peer, Tag: inquiryTag}, &i.stopped) ||
			!q.exchange(&backends.Op{Kind: backends.Recv, Out: backends.Slice(never), Peer: peer, Tag: verdictTag}, &i.stopped) ||
			never[0] == 0 {
			return
		}
		// The peer also says that of a receive that it has just finished, so the send gets one more step.
		t.advancing.Lock()
		defer t.advancing.Unlock()
		t.hopeless = backends.Faultf(backends.ErrPeerLost, []int{peer},
			"rank %d is destroying the group too, and has not issued its side of this %s", peer, s.name)
	})
}

func (i *inquirer) stop() {
	i.stopped.Store(true)
	i.running.Wait()
}

// answerInquiries starts to answer, unless Close is over within its grace, until the function returned is called.
func (q *Queue) answerInquiries() (stop func()) {
	var stopped atomic.Bool
	ended := make(chan struct{})
	timer := time.AfterFunc(CloseGrace, func() {
		defer close(ended)
		for {
			var question inquiry
			receive := &backends.Op{Kind: backends.Recv, Out: backends.Slice(question[:]), Peer: backends.AnySource, Tag: inquiryTag}
			if !q.exchange(receive, &stopped) {
				return
			}
			never := []int64{0}
			if !q.mayYetMeet(receive.Peer, question) {
				never[0] = 1
			}
			q.exchange(&backends.Op{Kind: backends.Send, In: backends.Slice(never), Peer: receive.Peer, Tag: verdictTag}, &stopped)
		}
	})
	return func() {
		if stopped.Store(true); !timer.Stop() {
			<-ended
		}
	}
}

// mayYetMeet reports whether this rank, which is leaving, has or may still issue the other side of peer's operation.
func (q *Queue) mayYetMeet(peer int, question inquiry) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if slices.ContainsFunc(q.order.turns, turn.isPlace) { // a callback may issue anything
		return true
	}
	if backends.Kind(question[0]) != backends.Send {
		return q.issued >= uint64(question[1])
	}
	for _, w := range q.waits {
		if w.kind == backends.Recv && int64(w.tag) == question[1] && (w.peer == peer || w.peer == backends.AnySource) {
			return true
		}
	}
	return false
}
