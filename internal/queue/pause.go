package queue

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
func (t *Task) Pause() (resume func()) {
	resume, _ = t.hold()
	return resume
}

// hold is Pause. It also reports whether the backend knows how far the output is written.
func (t *Task) hold() (resume func(), known bool) {
	resumed := make(chan struct{})
	if !t.resumed.CompareAndSwap(nil, &resumed) {
		return nil, false
	}
	defer t.lock()()
	proceed := func() {
		t.resumed.Store(nil)
		if close(resumed); t.isOrdered() {
			t.fifo.startEarly()
		}
	}
	if t.over || t.queue.parent != nil || t.op.Out.Size() == 0 {
		proceed() // there is nothing to keep from the caller
		return func() {}, true
	}
	holder, ok := t.execution.(backends.Holder)
	if t.execution != nil && (!ok || !holder.Hold()) {
		proceed()
		return nil, ok
	}
	return func() {
		defer t.lock()()
		if !t.over && t.execution != nil { // or else it has not started, or has been rewound
			holder.Release()
		}
		proceed()
	}, true
}

// lock keeps t from being advanced, started early or rewound.
func (t *Task) lock() (unlock func()) {
	t.advancing.Lock()
	if !t.isOrdered() {
		return t.advancing.Unlock
	}
	t.queue.mu.Lock()
	return func() {
		t.queue.mu.Unlock()
		t.advancing.Unlock()
	}
}

// beginStep takes advancing. If the task is paused, it waits for about patience instead, and returns false.
func (t *Task) beginStep(patience time.Duration) bool {
	t.advancing.Lock()
	resumed := t.resumed.Load()
	if resumed == nil || t.queue.leaving.Load() && t.queue.comm.Err() != nil { // Close cannot wait for the handler
		return true
	}
	t.advancing.Unlock()
	select {
	case <-*resumed:
	case <-time.After(patience):
	}
	return false
}
