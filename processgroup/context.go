package processgroup

import (
	"cmp"
	"context"
	"errors"
	"time"

	"lccl/internal/queue"
)

// keepDeadline makes r time out at ctx's deadline. That blames the rank that is
// late, where an abort would blame this one.
func (g *Group) keepDeadline(ctx context.Context, r *Request) {
	if deadline, ok := ctx.Deadline(); ok {
		left := max(time.Until(deadline), 0)
		if left < cmp.Or(r.timeout, g.Timeout())-time.Millisecond {
			r.timeout = left.Truncate(time.Millisecond) + time.Millisecond
		}
	}
}

// await waits for w, and aborts the group if ctx ends first.
func (g *Group) await(ctx context.Context, w *Work) (Result, error) {
	_, _ = w.Future().Get(ctx)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		_ = w.Wait(queue.Slice) // for its own timeout, which is due
	}
	if !w.IsCompleted() {
		g.Abort(context.Cause(ctx).Error())
	}
	result, err := w.Future().Get(context.Background())
	return result, withCause(ctx, err)
}

// withCause makes an operation's error its context's too, if that has ended.
func withCause(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return &cancelled{err, []error{ctx.Err(), context.Cause(ctx)}}
	}
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 { // ctx's timer has yet to fire
		return &cancelled{err, []error{context.DeadlineExceeded}}
	}
	return err
}

// cancelled is an operation's error that is also its context's.
type cancelled struct {
	error
	causes []error
}

func (c *cancelled) Unwrap() []error { return append([]error{c.error}, c.causes...) }
