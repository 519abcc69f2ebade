package queue

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"lccl/backends"
)

// Refusal returns why the queue accepts no more operations, or nil.
func (q *Queue) Refusal() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.refusal
}

// OnFailure has callback run once, in the first call of Fail, or here if that is over.
func (q *Queue) OnFailure(callback func(error)) {
	q.mu.Lock()
	cause := q.refusal
	if cause == nil {
		q.onFailure = append(q.onFailure, callback)
	}
	q.mu.Unlock()
	if cause != nil {
		q.tell(callback, cause)
	}
}

func (q *Queue) tell(callback func(error), cause error) {
	defer logPanic("lccl: a failure's callback panicked")
	callback(q.Describe("check", 0, cause))
}

// Abort fails every unfinished and later operation, on every rank.
func (q *Queue) Abort(reason string) {
	if reason != "" {
		reason = ": " + reason
	}
	_ = q.Told(q.Fail(backends.Faultf(backends.ErrAborted, []int{q.rank}, "rank %d aborted the group%s", q.rank, reason)))
}

// Fail ends the group, and returns the first cause, which may not be this one.
func (q *Queue) Fail(cause error) error {
	q.comm.Abort(cause)
	cause = q.comm.Err()
	q.mu.Lock()
	first := q.refusal == nil
	if first {
		q.refusal = cause
	}
	queued, onFailure, devices := q.order.takeQueued(), q.onFailure, q.devices
	q.onFailure = nil
	q.noteProgress()
	q.mu.Unlock()

	if fault, ok := errors.AsType[*backends.Fault](cause); first && ok && q.parent == nil && errors.Is(cause, backends.ErrDied) {
		q.config.Died(fault.Ranks)
	}
	if !errors.Is(cause, backends.ErrClosed) {
		q.dumped.Do(q.dumpFailure) // every caller waits for it, as any may go on to exit
	}
	if first {
		if q.parent != nil {
			_ = q.parent.Fail(cause)
		}
		for _, d := range devices {
			_ = d.Fail(cause)
		}
	}
	for _, callback := range onFailure {
		q.tell(callback, cause)
	}

	// The queue may be held up by a callback, so it is emptied here.
	var callbacks []func()
	for _, t := range queued {
		if run := t.finish(cause); run != nil {
			callbacks = append(callbacks, run)
		}
	}
	if callbacks != nil {
		go func() { // owned by the user's code, which may block for as long as it likes
			for _, run := range callbacks {
				run()
			}
		}()
	}
	return cause
}

// monitoredTimeout adds to a barrier's timeout the sentences that PyTorch's users, and its tests, look for.
func monitoredTimeout(err error, rank int, timeout time.Duration) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if !ok || !errors.Is(err, backends.ErrTimeout) || len(fault.Ranks) == 0 {
		return err
	}
	numbers := make([]string, len(fault.Ranks))
	for i, r := range fault.Ranks {
		numbers[i] = strconv.Itoa(r)
	}
	verdict := fmt.Sprintf("Rank %s failed to pass monitoredBarrier in %d ms", numbers[0], timeout.Milliseconds())
	if len(numbers) > 1 {
		verdict += fmt.Sprintf("; in all, Ranks %s failed to pass monitoredBarrier", strings.Join(numbers, ", "))
	}
	if rank == 0 {
		return fmt.Errorf("%w. Rank 0 timed out in monitoredBarrier: %s", err, verdict)
	}
	return fmt.Errorf("%w. Rank %d successfully reached monitoredBarrier, but received errors while waiting "+
		"for send/recv from rank 0 or another: %s", err, rank, verdict)
}
