package work

import (
	"context"

	"lccl/internal/queue"
)

// A Future is a value, or an error, that may not be known yet.
type Future[T any] queue.Future

// typed makes the absence of a value the zero T.
func typed[T any](value any, err error) (T, error) {
	result, _ := value.(T)
	return result, err
}

// Done returns a channel that is closed when the outcome is known. Its
// caller counts as waiting for the operation from then on.
func (f *Future[T]) Done() <-chan struct{} { return (*queue.Future)(f).Done() }

// Get waits for the outcome. If ctx ends first, it returns ctx's cause and cancels nothing.
func (f *Future[T]) Get(ctx context.Context) (T, error) { return typed[T]((*queue.Future)(f).Get(ctx)) }

// OnDone has callback run once with the outcome: in this call if that is known,
// and otherwise on the goroutine that learns it, after those added before.
// A waiter may wake before it has run. If it panics, the panic is logged.
func (f *Future[T]) OnDone(callback func(T, error)) {
	(*queue.Future)(f).OnDone(func(value any, err error) { callback(typed[T](value, err)) })
}

// Then returns the future of next applied to f's value, run as by [Future.OnDone].
// If f fails, next is not called and the new future has the same error. If next
// panics, that is the new future's error.
func Then[T, U any](f *Future[T], next func(T) (U, error)) *Future[U] {
	return (*Future[U])((*queue.Future)(f).Then(func(value any) (any, error) {
		input, _ := typed[T](value, nil)
		return next(input)
	}))
}
