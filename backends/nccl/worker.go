package nccl

import (
	"context"
	"log/slog"
	"runtime/debug"
	"sync"
)

// A worker runs functions in the background, one after another. One that NCCL
// never lets go of holds a thread, but no caller.
type worker struct {
	mu   sync.Mutex
	last chan struct{} // closed when the last one has ended
}

func (w *worker) start(f func()) {
	done := make(chan struct{})
	w.mu.Lock()
	before := w.last
	w.last = done
	w.mu.Unlock()
	go func() {
		defer close(done)
		defer func() {
			if p := recover(); p != nil {
				slog.Error("lccl: a bug in ending an NCCL communicator", "panic", p, "stack", string(debug.Stack()))
			}
		}()
		if before != nil {
			<-before
		}
		f()
	}()
}

// wait reports whether all that have been started ended before ctx did.
func (w *worker) wait(ctx context.Context) bool {
	w.mu.Lock()
	last := w.last
	w.mu.Unlock()
	if last == nil {
		return true
	}
	select {
	case <-last:
		return true
	case <-ctx.Done():
		return false
	}
}
