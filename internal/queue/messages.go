package queue

import (
	"time"

	"lccl/backends"
	"lccl/internal/trace"
)

// A program may have a great many messages pending, so one that no caller is waiting for is parked: no one
// runs its fifo. One goroutine has the backend move them all, and hands each back to its fifo as it ends.

// A messageMover is a communicator that lets messages be parked. With any other, each has its fifo's goroutine.
type messageMover interface {
	// WatchMessage has MoveMessages return token once e has ended, unless its Advance has reported that by then.
	WatchMessage(e backends.Execution, token any)
	// MoveMessages works on all messages until some that are watched have ended, or for about patience.
	MoveMessages(patience time.Duration) (tokens []any)
}

// parkedMessages are a queue's. Its mu guards them. While there are any, moving is set or start is due.
type parkedMessages struct {
	mover  messageMover // nil if the communicator is none
	parked map[*Task]struct{}
	moving bool
	start  *time.Timer
}

// A parking is a task's state for being parked. The queue's mu guards it.
type parking struct {
	// parks is set for a message that may be, before anyone else has the task.
	parks bool
	// watched is set once the mover has its token, and due once it must be run until it ends.
	watched, due bool
	// alarm runs the fifo for a step, if the task's timeout is running.
	alarm *time.Timer
}

func (t *Task) mayPark() bool {
	if !t.parks || t.due {
		return false
	}
	awaited, _ := t.waiting.state()
	return !awaited
}

// park is for a task whose fifo no one has taken.
func (t *Task) park() {
	q, m := t.queue, &t.queue.messages
	if _, isParked := m.parked[t]; isParked {
		return
	}
	if !t.watched {
		t.watched = true
		m.mover.WatchMessage(t.execution, t)
	}
	if _, timed := t.waiting.state(); timed || !t.patient {
		left := t.timeLeft()
		if !t.warned {
			left = min(left, LongWait-(t.timeout-left))
		}
		f := t.fifo
		t.alarm = time.AfterFunc(left, func() { f.queue.background.serve(f) })
	}
	t.entry.Unawaited = t.alarm == nil
	q.recorder.Stall(&t.entry)
	if m.parked[t] = struct{}{}; m.moving || len(m.parked) > 1 {
		return
	}
	if m.start == nil {
		m.start = time.AfterFunc(claimTime, q.background.moveMessages)
	} else {
		m.start.Reset(claimTime)
	}
}

func (t *Task) unpark() {
	m := &t.queue.messages
	if delete(m.parked, t); len(m.parked) == 0 && m.start != nil {
		m.start.Stop()
	}
	if t.alarm != nil {
		t.alarm.Stop()
		t.alarm = nil
	}
}

// recordParked puts parked messages back in the recorder's ring, if later operations have pushed them out.
// It takes only a few, which would otherwise push out all else. The caller holds mu.
func (q *Queue) recordParked() {
	left := trace.Capacity / 8
	for t := range q.messages.parked {
		if left--; left < 0 {
			return
		}
		q.recorder.Stall(&t.entry)
	}
}
