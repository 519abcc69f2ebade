package processgroup

import (
	"context"
	"errors"
	"sync"
	"time"

	"lccl/backends"
	"lccl/internal/binding"
	"lccl/internal/digest"
	"lccl/internal/queue"
	"lccl/internal/recorder"
	"lccl/work"
)

// A Work follows an operation that runs in the background.
type Work = work.Work[Result]

// A Result is what a finished operation has to tell, besides its output buffers.
type Result struct {
	// Seq is a collective's number in its group, from 1.
	Seq uint64
	// Source is the sender of a received message.
	Source int
	// Rows and Values are the sum of a [SparseAllReduce]: every row that any rank
	// gave, in ascending order, and their elements.
	Rows   []int64
	Values Buffer
}

// Do runs an operation, on the calling goroutine if nothing is queued before it.
//
// The ranks cannot take back an operation that one of them has begun, so if ctx
// ends first, the group fails. Either way the buffers are free on return.
func (g *Group) Do(ctx context.Context, r Request) error {
	if ctx.Err() != nil {
		return g.opError(r.name(), context.Cause(ctx))
	}
	g.keepDeadline(ctx, &r)
	t, err := g.issue(&r, true, func() error {
		if errors.Is(ctx.Err(), context.Canceled) { // keepDeadline has seen to a deadline
			return context.Cause(ctx)
		}
		return nil
	})
	if t == nil {
		return withCause(ctx, err)
	}
	_, err = g.await(ctx, (*Work)(t))
	return err
}

// Start issues an operation that runs in the background, whether or not anyone
// waits for it. Its buffers must be left alone until the Work has completed.
//
// A callback of the Work's future may issue collectives, and wait for them. In the
// group's order they come where the callback was added, so it must not wait for a
// collective that was issued later than that. docs/operations.md has the rules.
//
// A message's timeout runs only while someone waits for it, unless the request has its own.
func (g *Group) Start(r Request) (*Work, error) {
	t, err := g.issue(&r, false, nil)
	return (*Work)(t), err
}

func init() {
	binding.Of = func(group any) *binding.Group { return &group.(*Group).binding }
	binding.Issue = binding.IssueFunc[*Group, Request](
		func(g *Group, r Request, synchronous bool, interrupt func() error) (*queue.Task, error) {
			return g.issue(&r, synchronous, interrupt)
		})
}

// issue is as [binding.IssueFunc] says. It changes r.
func (g *Group) issue(r *Request, synchronous bool, interrupt func() error) (*queue.Task, error) {
	op := &r.op
	terms := queue.Terms{Timeout: r.timeout, Label: r.label, Monitored: r.monitored}
	err := r.check(g.rank, g.size)
	switch {
	case err != nil:
	case synchronous && op.Kind == backends.SparseAllReduce && op.Launch == nil:
		err = invalidf("the sum is in a work's result, so start it in the background")
	case r.window != nil:
		terms.Ended, err = r.window.enter(g, op.Kind != backends.WaitSignal, r.evenIfFreed)
	}
	switch {
	case err != nil:
		return nil, g.opError(r.name(), err)
	case op.Launch != nil:
		return g.launch(r, terms, interrupt)
	}
	return g.queue.Issue(op, terms, synchronous)
}

func (r *Request) name() string { return r.label.Name(r.op.Kind) }

// exclusively runs f in the order of g's collectives, with none beside it. Its error fails the group.
func (g *Group) exclusively(ctx context.Context, label recorder.Label, f func(context.Context) error) error {
	t, err := g.queue.Issue(new(backends.Op), queue.Terms{Label: label, Exclusive: func() error {
		ctx, stop := g.whileHealthy(ctx)
		defer stop()
		return f(ctx)
	}}, false)
	if err == nil {
		_, err = g.await(ctx, (*Work)(t))
	}
	return err
}

// launch is the rest of issue, for a request on a stream.
func (g *Group) launch(r *Request, terms queue.Terms, interrupt func() error) (*queue.Task, error) {
	d, err := g.onDevice(r.ordinal)
	if err != nil {
		if terms.Ended != nil {
			terms.Ended()
		}
		if g.comm.Err() != nil {
			err = g.queue.Told(err)
		}
		return nil, g.opError(r.name(), err)
	}
	settleDeterminism(&r.op)
	var interruption error
	t, err := d.queue.Launch(&r.op, terms, func() {
		if interrupt != nil && interruption == nil {
			if interruption = interrupt(); interruption != nil {
				d.queue.Abort(interruption.Error())
			}
		}
	})
	if err != nil && interruption != nil {
		err = &cancelled{err, []error{interruption}}
	}
	return t, err
}

// settleDeterminism keeps the wish for determinism only where it can make a difference.
func settleDeterminism(op *backends.Op) {
	if !op.Launch.Deterministic {
		return
	}
	if op.Kind.Traits().Reducing && op.DType >= backends.Float8E4M3 {
		op.Shape = digest.Of(op.Shape, deterministicShape)
		return
	}
	launch := *op.Launch // the request may be used again
	launch.Deterministic, op.Launch = false, &launch
}

// whileHealthy returns a context that ends with g's timeout, or soon after g has failed on any rank.
func (g *Group) whileHealthy(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithTimeout(ctx, g.Timeout())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		defer cancel()
		for ctx.Err() == nil && g.comm.Err() == nil {
			select {
			case <-ctx.Done():
			case <-time.After(queue.Slice):
			}
		}
	})
	return ctx, func() {
		cancel()
		watcher.Wait()
	}
}

// enter counts an operation of g as a user until it calls leave, unless the window is freed.
func (w *Window) enter(g *Group, isAccess, evenIfFreed bool) (leave func(), err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.group != g:
		return nil, invalidf("the window belongs to group %s", w.group.name)
	case w.released || w.freed && !evenIfFreed:
		return nil, errFreed
	}
	if w.users++; isAccess {
		w.accesses++
	}
	return func() { w.leave(isAccess) }, nil
}

// leave undoes enter. The last user of a released window gives back its memory.
func (w *Window) leave(isAccess bool) {
	w.mu.Lock()
	if w.users--; isAccess {
		if w.accesses--; w.accesses == 0 {
			w.idle.Broadcast()
		}
	}
	last := w.released && w.users == 0
	w.mu.Unlock()
	if last {
		w.backend.Release()
	}
}
