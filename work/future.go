package work

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
)

// A Future is a value, or an error, that may not be known yet.
// Its methods may be called from any goroutine.
type Future[T any] struct {
	done  chan struct{}
	chain *chain
	value T // value and err do not change once done is closed
	err   error
}

// A chain is what an operation's future shares with all that [Then] derives from it.
//
// Their callbacks run in the order added, whichever of the futures each was added to. That is
// the order that they would have if the operation were done already, so it depends on no race.
type chain struct {
	runner Runner

	mu        sync.Mutex
	callbacks []func()
}

// Done returns a channel that is closed when the outcome is known. Its
// caller counts as waiting for the operation from then on.
func (f *Future[T]) Done() <-chan struct{} {
	if !f.known() {
		f.chain.runner.Watch()
		f.chain.runner.Hurry()
	}
	return f.done
}

// Get waits for the outcome. If ctx ends first, it returns ctx's cause and cancels nothing.
func (f *Future[T]) Get(ctx context.Context) (T, error) {
	if runner := f.chain.runner; !f.known() {
		runner.BeginWait()
		defer runner.EndWait()
		runner.Hurry()
		select {
		case <-f.done:
		case <-ctx.Done():
		}
	}
	if !f.known() {
		var zero T
		return zero, context.Cause(ctx)
	}
	return f.outcome()
}

// outcome is for a future that is known, and a caller that hands it to the program.
func (f *Future[T]) outcome() (T, error) {
	if f.err != nil {
		f.chain.runner.Reported()
	}
	return f.value, f.err
}

// OnDone has callback run once with the outcome: in this call if that is known,
// and otherwise on the goroutine that learns it, after those added before.
// A waiter may wake before it has run. If it panics, the panic is logged.
func (f *Future[T]) OnDone(callback func(T, error)) {
	f.chain.runner.Reported()
	f.add(false, func() { callback(f.value, f.err) })
}

// Forward is OnDone for a framework that completes a future of its own with the outcome.
// The program has then not yet learnt of an error, and callback does not count as the program's.
func (f *Future[T]) Forward(callback func(T, error)) {
	f.add(true, func() { callback(f.value, f.err) })
}

func (f *Future[T]) add(forwards bool, callback func()) {
	c := f.chain
	place := c.runner.Place(forwards)
	run := func() {
		place.Enter()
		defer place.Leave()
		defer logPanic()
		callback()
	}
	c.mu.Lock()
	known := f.known()
	if !known {
		c.callbacks = append(c.callbacks, run)
	}
	c.mu.Unlock()
	if known {
		run()
	} else {
		c.runner.Hurry()
	}
}

// logPanic keeps a callback's panic from ending a process that is not ours.
func logPanic() {
	if p := recover(); p != nil {
		slog.Error("lccl: a future's callback panicked", "panic", p, "stack", string(debug.Stack()))
	}
}

// Then returns the future of next applied to f's value, run as by [Future.OnDone].
// If f fails, next is not called and the new future has the same error. If next
// panics, that is the new future's error.
func Then[T, U any](f *Future[T], next func(T) (U, error)) *Future[U] {
	derived := &Future[U]{done: make(chan struct{}), chain: f.chain}
	f.add(false, func() {
		var result U
		err := f.err
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("lccl: a future's callback panicked: %v", p)
			}
			// Any callbacks that derived has are behind this one in the chain.
			derived.settle(result, err)
		}()
		if err == nil {
			result, err = next(f.value)
		}
	})
	return derived
}

func (f *Future[T]) known() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// settle makes the outcome known, and reports whether the chain has callbacks to run.
func (f *Future[T]) settle(value T, err error) bool {
	f.chain.mu.Lock()
	defer f.chain.mu.Unlock()
	f.value, f.err = value, err
	close(f.done)
	return len(f.chain.callbacks) > 0
}

// run runs the callbacks, and those that are added meanwhile to a derived future.
func (c *chain) run() {
	finished := false
	defer func() {
		if !finished { // a callback has ended its goroutine, as testing's FailNow does
			go c.run()
		}
	}()
	for callback := c.next(); callback != nil; callback = c.next() {
		callback()
	}
	finished = true
}

func (c *chain) next() (callback func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.callbacks) > 0 {
		callback, c.callbacks[0] = c.callbacks[0], nil
		c.callbacks = c.callbacks[1:]
	}
	return callback
}
