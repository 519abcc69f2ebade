package processgroup

import (
	"cmp"
	"context"
	"errors"
	"time"

	"lccl/backends"
)

// Do runs an operation, on the calling goroutine if nothing is queued before it.
//
// The ranks cannot take back an operation that one of them has begun, so if ctx
// ends first, the group fails. Either way the buffers are free on return.
func (g *Group) Do(ctx context.Context, r Request) error {
	if ctx.Err() != nil {
		return g.opError(r.name(), 0, context.Cause(ctx))
	}
	g.keepDeadline(ctx, &r)
	if r.placement != nil && r.placement.interrupt == nil {
		r = r.WithInterrupt(cancellation(ctx))
	}
	w, err := g.Try(&r)
	if w == nil {
		return withCause(ctx, err)
	}
	_, err = g.await(ctx, w)
	return err
}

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

// cancellation reports the end of ctx, but for its deadline, which keepDeadline has seen to.
func cancellation(ctx context.Context) func() error {
	return func() error {
		if errors.Is(ctx.Err(), context.Canceled) {
			return context.Cause(ctx)
		}
		return nil
	}
}

// await waits for w, and aborts the group if ctx ends first.
func (g *Group) await(ctx context.Context, w *Work) (Result, error) {
	t := taskOf(w)
	t.BeginWait()
	defer t.EndWait()
	select {
	case <-w.Done():
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			_ = w.Wait(slice) // for its own timeout, which is due
		}
		if !w.IsCompleted() {
			g.Abort(context.Cause(ctx).Error())
		}
		<-w.Done()
	}
	result, err := w.Result()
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

// Try is Do for a caller that has other things to watch, such as signals. If
// the operation has to queue, or takes more than about 0.1 s, it moves to the
// background and Try returns its Work. Otherwise the Work is nil.
func (g *Group) Try(r *Request) (*Work, error) {
	if r.op.Launch != nil {
		return g.launch(r)
	}
	if !r.op.Kind.IsCollective() {
		return g.tryMessage(r)
	}
	if r.op.Kind == backends.SparseAllReduce {
		err := invalidf("the sum is in a work's result, so start it in the background")
		return nil, g.opError(r.op.Kind.String(), 0, err)
	}
	g.mu.Lock()
	if entered.count.Load() == 0 && g.isFree() && g.tryFastPathFor(r) {
		g.mu.Unlock()
		return nil, nil
	}
	return g.tryCollective(r)
}

// tryCollective is the rest of Try. It releases mu.
func (g *Group) tryCollective(r *Request) (*Work, error) {
	q := &g.queue
	if !q.freeAt(q.position(originIn(g).place)) || g.refusal != nil || g.leaving.Load() {
		g.mu.Unlock()
		return g.Start(*r)
	}
	// The queue keeps a task for this, so the usual call allocates nothing.
	if q.inline == nil {
		q.inline = new(task)
	}
	t := q.inline
	if err := g.prepare(t, r); err != nil {
		t.Request = Request{}
		g.mu.Unlock()
		return nil, err
	}
	q.busy, q.current = true, t
	g.rewindFor(t)
	g.pending++
	g.issued++
	t.issued = 0 // it is recorded as it starts
	g.mu.Unlock()

	done, err := t.tryHere()
	var w *Work
	g.mu.Lock()
	if done {
		g.recorder.end(t, err)
		t.op, t.fused, t.execution, q.current = backends.Op{}, nil, nil, nil
		g.ended()
	} else {
		w, t.inQueue, q.inline = t.work, true, nil
	}
	g.release()
	g.mu.Unlock()
	return w, err
}

// tryHere runs the task for one slice. If that is not enough, it gets a Work.
func (t *task) tryHere() (done bool, err error) {
	patience := min(slice, t.timeout)
	switch done, err = t.advance(patience); {
	case err != nil:
		t.noteEnd(err)
		if err = t.report(err); !t.harmless {
			err = t.group.told(err)
		}
		return true, err
	case !done:
		t.noteStall()
		t.background()
		t.promise.Start(patience)
		t.total = patience
	}
	return done, nil
}

// Start issues an operation that runs in the background, whether or not anyone
// waits for it. Its buffers must be left alone until the Work has completed.
//
// A callback of the Work's future may issue collectives, and wait for them. In the
// group's order they come where the callback was added, so it must not wait for a
// collective that was issued later than that. [Place] has the details.
//
// A message's timeout runs only while someone waits for it, unless the request has its own.
func (g *Group) Start(r Request) (*Work, error) {
	if r.op.Launch != nil {
		return g.launch(&r)
	}
	t := new(task)
	if err := g.prepare(t, &r); err != nil {
		return nil, err
	}
	if r.op.Kind.IsCollective() {
		return g.enqueue(t)
	}
	if err := g.admitMessage(t); err != nil {
		return nil, err
	}
	t.background()
	// It starts here, so that messages are matched in the order issued.
	if done, err := t.step(0); done {
		t.finish(err) // no one has had the Work, so there are no callbacks
		return t.work, nil
	}
	t.awaitClaim()
	return t.work, nil
}

// prepare makes t the task for r, if r is valid.
func (g *Group) prepare(t *task, r *Request) error {
	t.Request, t.group, t.origin = *r, g, originIn(g)
	err := t.check(g.rank, g.size)
	if err == nil && t.window != nil {
		err = t.enterWindow()
	}
	if err != nil {
		return g.opError(t.name(), 0, err)
	}
	kind, onHost := t.op.Kind, t.op.Launch == nil
	t.isWait = onHost && (kind == backends.Recv || kind == backends.WaitSignal)
	t.patient = t.timeout == 0 && (t.isWait || onHost && kind == backends.Send)
	t.op.Optional = t.isWait
	t.op.FromCallback = t.origin.marked && kind.IsCollective()
	if t.timeout == 0 {
		t.timeout = time.Duration(g.timeout.Load())
	}
	if sparse := t.op.Sparse; sparse != nil { // the backend writes to it, and r may be used again
		t.op.Sparse = &backends.Sparse{Width: sparse.Width, Rows: sparse.Rows}
	}
	return nil
}

// admit counts t as pending, unless the group has ended. The caller holds mu.
func (g *Group) admit(t *task) error {
	// A message that arrived before a rank was lost is still delivered.
	lateReceive := t.op.Kind == backends.Recv && errors.Is(g.refusal, backends.ErrPeerLost) && !g.leaving.Load()
	if g.refusal != nil && !lateReceive {
		g.unseen.note(g.refusal)
		return g.opError(t.name(), 0, g.refusal)
	}
	if g.leaving.Load() && !t.origin.callback { // or a busy thread could keep Close waiting for ever
		return g.opError(t.name(), 0, errDestroyed)
	}
	if g.pending++; t.isWait {
		g.waits[t] = awaitedMessage{t.op.Kind, t.op.Peer, t.op.Tag}
	}
	t.issued = g.recorder.clock.Now()
	g.recorder.add(t)
	return nil
}

// ended undoes admit. The caller holds mu.
func (g *Group) ended() {
	if g.pending--; g.draining {
		g.changed.Broadcast()
	}
	g.noteProgress()
}

// endedTask is ended for a task that may have been in the background.
func (g *Group) endedTask(t *task) {
	if t.isWait {
		delete(g.waits, t)
	}
	g.ended()
}

func (g *Group) admitMessage(t *task) error {
	g.mu.Lock()
	err := g.admit(t)
	g.mu.Unlock()
	if err != nil {
		t.leaveWindow()
	}
	return err
}

func (g *Group) tryMessage(r *Request) (*Work, error) {
	t := new(task)
	if err := g.prepare(t, r); err != nil {
		return nil, err
	}
	if err := g.admitMessage(t); err != nil {
		return nil, err
	}
	t.advancing.Lock() // Close may look at a receive
	done, err := t.tryHere()
	t.over = done
	t.advancing.Unlock()
	if !done {
		go t.completeMessage()
		return t.work, nil
	}
	t.leaveWindow()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.recorder.end(t, err)
	g.endedTask(t)
	return nil, err
}
