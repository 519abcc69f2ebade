package queue

import (
	"slices"
	"time"
)

// release ends the caller's hold on the fifo.
func (f *fifo) release() {
	if f.busy = false; f.current != nil || len(f.turns) > 0 {
		f.stopWatchdog() // a callback that has just run a collective is not stuck
		f.call()
	}
}

// call makes sure that someone will run the tasks, or that a place does not hold them up for ever.
func (f *fifo) call() {
	if f.startEarly(); f.busy || f.called {
		return
	}
	switch {
	case f.head() != nil && f.head().mayPark():
		f.head().park()
	case f.head() != nil:
		f.stopWatchdog()
		f.called = true
		go f.queue.background.serve(f) // owned by the pending tasks, for which Stop waits
	case len(f.turns) == 0 || !f.queue.leaving.Load() && !slices.ContainsFunc(f.turns, turn.isTask):
		f.stopWatchdog()
	case f.blocker != f.turns[0].place:
		f.stopWatchdog()
		blocker := f.turns[0].place
		f.blocker, f.watchdog = blocker, time.AfterFunc(f.queue.timeout(), func() { f.queue.background.reportStuck(blocker) })
	}
}

func (f *fifo) stopWatchdog() {
	if f.blocker != nil {
		f.watchdog.Stop()
		f.blocker = nil
	}
}
