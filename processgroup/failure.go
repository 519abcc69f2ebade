package processgroup

import (
	"errors"
	"log/slog"
	"runtime/debug"

	"lccl/backends"
	"lccl/internal/incarnation"
)

// Err returns the failure that has ended the group, or nil.
func (g *Group) Err() error {
	if err := g.comm.Err(); err != nil {
		return g.told(g.opError("check", 0, g.fail(err)))
	}
	return nil
}

// OnFailure has callback run once, when this rank first meets the group's failure, on the
// goroutine that meets it and before that reports it; or in this call if it has. If the group
// is closed first, the error is [backends.ErrClosed]. The callback must not close the group,
// or wait for its work. If it panics, the panic is logged.
func (g *Group) OnFailure(callback func(error)) {
	g.mu.Lock()
	cause := g.refusal
	if cause == nil {
		g.onFailure = append(g.onFailure, callback)
	}
	g.mu.Unlock()
	if cause != nil {
		g.tell(callback, cause)
	}
}

func (g *Group) tell(callback func(error), cause error) {
	defer func() {
		if p := recover(); p != nil {
			slog.Error("lccl: a failure's callback panicked", "panic", p, "stack", string(debug.Stack()))
		}
	}()
	callback(g.opError("check", 0, cause))
}

// Abort fails every unfinished and later operation, on every rank.
func (g *Group) Abort(reason string) {
	if reason != "" {
		reason = ": " + reason
	}
	_ = g.told(g.fail(backends.Faultf(backends.ErrAborted, []int{g.rank}, "rank %d aborted the group%s", g.rank, reason)))
}

// fail ends the group, and returns the first cause, which may not be this one.
func (g *Group) fail(cause error) error {
	g.comm.Abort(cause)
	cause = g.comm.Err()
	g.mu.Lock()
	first := g.refusal == nil
	if first {
		g.refusal = cause
	}
	queued, onFailure, devices := g.queue.takeQueued(), g.onFailure, g.devices
	g.onFailure = nil
	g.call()
	g.noteProgress()
	g.mu.Unlock()

	if fault, ok := errors.AsType[*backends.Fault](cause); first && ok && g.device == nil && errors.Is(cause, backends.ErrDied) {
		for _, r := range fault.Ranks {
			incarnation.Declare(g.roster.processes[r])
		}
	}
	if !errors.Is(cause, backends.ErrClosed) {
		g.dumped.Do(g.dumpFailure) // every caller waits for it, as any may go on to exit
	}
	if first {
		if g.device != nil {
			_ = g.device.parent.fail(cause)
		}
		for _, d := range devices {
			_ = d.fail(cause)
		}
	}
	for _, callback := range onFailure {
		g.tell(callback, cause)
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
