package processgroup

import (
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
)

// A brake lets a waiter keep a task in the background from being advanced.
type brake struct {
	// advancing is held around each step.
	advancing sync.Mutex
	// resumed is set while the task is paused, and closed when it no longer is.
	resumed atomic.Pointer[chan struct{}]
	over    bool // the last step has been taken; guarded by advancing
}

// Pause keeps an operation on the host from writing its output until resume is called. It is
// for a waiter that is about to run a signal handler, which must see the old values or the new.
//
// It returns nil if the output is partly written, or if the operation is paused already.
// It may take 0.1 s. Until resume, the other ranks wait for this one.
func Pause(w *Work) (resume func()) {
	resume, _ = taskOf(w).hold()
	return resume
}

// hold is Pause. It also reports whether the backend knows how far the output is written.
func (t *task) hold() (resume func(), known bool) {
	resumed := make(chan struct{})
	if !t.resumed.CompareAndSwap(nil, &resumed) {
		return nil, false
	}
	t.advancing.Lock()
	defer t.advancing.Unlock()
	proceed := func() {
		t.resumed.Store(nil)
		close(resumed)
	}
	if t.over || t.group.device != nil || t.op.Out.Size() == 0 {
		proceed() // there is nothing to keep from the caller
		return func() {}, true
	}
	if t.execution == nil { // it is still in the queue
		return proceed, true
	}
	holder, ok := t.execution.(backends.Holder)
	if !ok || !holder.Hold() {
		proceed()
		return nil, ok
	}
	return func() {
		t.advancing.Lock()
		defer t.advancing.Unlock()
		if !t.over {
			holder.Release()
		}
		proceed()
	}, true
}

// beginStep takes advancing. If the task is paused, it waits for about patience instead, and returns false.
func (t *task) beginStep(patience time.Duration) bool {
	t.advancing.Lock()
	resumed := t.resumed.Load()
	if resumed == nil || t.group.leaving.Load() && t.group.comm.Err() != nil { // Close cannot wait for the handler
		return true
	}
	t.advancing.Unlock()
	select {
	case <-*resumed:
	case <-time.After(patience):
	}
	return false
}
