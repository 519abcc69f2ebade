// Package connecting has what every backend needs while it sets something up under a context.
package connecting

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"lccl/backends"
)

// Run runs one of a backend's own operations, and fails c if ctx ends first.
func Run(ctx context.Context, c backends.Communicator, op *backends.Op) error {
	execution, err := c.Start(op)
	if err != nil {
		return err
	}
	return Finish(ctx, c, execution)
}

// Finish is [Run] for an operation that has been started.
func Finish(ctx context.Context, c backends.Communicator, execution backends.Execution) error {
	for {
		if done, err := Await(ctx, execution); done {
			return err
		}
		late, who := execution.Awaited()
		c.Abort(GivenUp(ctx, late, who))
	}
}

// Await advances execution, at least once, until it is done or ctx has ended.
func Await(ctx context.Context, execution backends.Execution) (done bool, err error) {
	const lookEvery = 20 * time.Millisecond
	for {
		if done, err = execution.Advance(lookEvery); done || ctx.Err() != nil {
			return done, err
		}
	}
}

// GivenUp returns the error for a set-up that ctx ended while it waited for who, which are the ranks late.
func GivenUp(ctx context.Context, late []int, who string) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return backends.Faultf(backends.ErrTimeout, late, "while connecting, waited for %s", who)
	}
	return fmt.Errorf("while connecting, waiting for %s: %w", who, context.Cause(ctx))
}

// AllOrNone makes n communicators at once, as they may wait for each other. If one build fails, it
// cancels the others, and closes all that they return, with an error or not. A build may return nil.
func AllOrNone(
	ctx context.Context, n int, build func(ctx context.Context, i int) (backends.Communicator, error),
) ([]backends.Communicator, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	made := make([]backends.Communicator, n)
	var (
		builders sync.WaitGroup
		first    sync.Once
		failure  error
	)
	for i := range made {
		one := func() {
			var err error
			if made[i], err = build(ctx, i); err != nil {
				first.Do(func() { failure = err })
				cancel()
			}
		}
		if i < n-1 {
			builders.Go(one)
		} else {
			one()
		}
	}
	builders.Wait()
	if failure == nil {
		return made, nil
	}
	for _, c := range made {
		if c != nil {
			c.Abort(failure)
			_ = c.Close() // the failure matters more
		}
	}
	return nil, failure
}
