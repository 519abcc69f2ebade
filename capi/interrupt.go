package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"lccl/internal/bug"
	"lccl/internal/queue"
)

// An interrupter is the caller's way to end a wait. The zero one never does.
type interrupter struct {
	callback *[0]byte
	// context is where the callback's argument is. Go never loads that, as it need not be a valid pointer.
	context *unsafe.Pointer
}

// poll must be called on the caller's thread.
func (i interrupter) poll() error {
	if i.callback != nil && C.bridge_interrupted(i.callback, i.context) != 0 {
		return errInterrupted
	}
	return nil
}

// run calls body on another goroutine, so that the caller's thread is free to poll.
// After an interruption it waits for body, and fails even if that has succeeded.
func (i interrupter) run(body func(context.Context) error) (err error) {
	if i.callback == nil {
		return body(context.Background())
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	done, place := make(chan struct{}), queue.Delegate()
	go func() {
		defer close(done)
		if place != nil {
			place.Enter()
			defer place.Leave()
		}
		err = bug.Guard(func() error { return body(ctx) })
	}()
	ticker := time.NewTicker(50 * time.Millisecond)
	defer ticker.Stop()
	for interrupted := false; !interrupted; interrupted = i.poll() != nil {
		select {
		case <-done:
			return err
		case <-ticker.C:
		}
	}
	cancel(errInterrupted)
	if <-done; !errors.Is(err, errInterrupted) {
		err = errors.Join(errInterrupted, err)
	}
	return err
}
