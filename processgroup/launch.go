package processgroup

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"lccl/backends"
	"lccl/work"
)

// OnStream returns r for buffers from [backends.DeviceMemory], on the GPU with that
// ordinal. The operation runs on stream, after what that already has. [Group.Start]
// returns once it is there, and its Work completes once the GPU has run it.
//
// A group orders and numbers these collectives apart from those on the host.
// Messages between two ranks run one after another, unless they are in a [Batch].
// The first operation waits for the ranks that it involves, to connect them.
func (r Request) OnStream(ordinal int, stream backends.Stream) Request {
	launch := &backends.Launch{Stream: stream}
	if r.op.Launch != nil {
		launch.Messages = r.op.Launch.Messages
	}
	r.op.Launch, r.placement = launch, &placement{ordinal: ordinal}
	return r
}

// WithInterrupt returns r with a function that [Group.Start] calls now and then while an
// operation from [Request.OnStream] waits for other ranks. An error from it aborts the group.
func (r Request) WithInterrupt(interrupt func() error) Request {
	if r.placement != nil {
		r.placement = &placement{r.placement.ordinal, interrupt}
	}
	return r
}

// A placement is what a request for a GPU has besides its operation.
type placement struct {
	ordinal   int
	interrupt func() error
}

// Batch runs sends and receives side by side, so that no order of them can deadlock. It
// needs [Request.OnStream]; messages on the host are like that anyway. Both ends of a message
// must use a batch, or neither. If it is the group's first operation on a GPU, all ranks must have one.
func Batch(messages ...Request) Request {
	r := Request{op: backends.Op{Kind: backends.Batch, Peer: AnySource, Launch: new(backends.Launch)}}
	for _, m := range messages {
		r.op.Launch.Messages = append(r.op.Launch.Messages, m.op)
		if m.op.Kind != backends.Send && m.op.Kind != backends.Recv {
			r.err = invalidf("a batch has only sends and receives, not %v", m.op.Kind)
		}
	}
	return r
}

func (r *Request) checkBatch(rank, size int) error {
	if r.placement == nil {
		return invalidf("a batch needs a stream: messages on the host need no batch")
	}
	launch := *r.op.Launch
	launch.Messages, r.op.Launch = slices.Clone(launch.Messages), &launch
	for i := range launch.Messages {
		m := Request{op: launch.Messages[i]}
		m.op.Launch = &launch
		if err := m.check(rank, size); err != nil {
			return err
		}
		launch.Messages[i] = m.op
	}
	return nil
}

// launch puts r on its stream, and hands it to a watchdog.
func (g *Group) launch(r *Request) (*Work, error) {
	t := new(task)
	if err := g.prepare(t, r); err != nil {
		return nil, err
	}
	d, err := g.onDevice(t.placement.ordinal)
	if err == nil && g.leaving.Load() && !t.origin.callback {
		err = errDestroyed
	}
	if err != nil {
		t.leaveWindow()
		if g.comm.Err() != nil {
			err = g.told(err)
		}
		return nil, g.opError(t.name(), 0, err)
	}
	launch := *t.op.Launch
	launch.Timeout = t.timeout
	t.group, t.op.Launch = d, &launch
	if t.op.Kind.IsCollective() {
		d.device.launching.Lock()
		defer d.device.launching.Unlock()
	}
	if err := t.startOnDevice(); err != nil {
		if t.leaveWindow(); d.comm.Err() != nil {
			return nil, g.told(err)
		}
		return nil, err
	}
	if err := t.awaitLaunch(); err != nil {
		_ = t.finish(err) // no one has had the Work, so there are no callbacks
		if interruption, ok := errors.AsType[*cancelled](err); ok {
			return nil, &cancelled{t.work.Err(), interruption.causes}
		}
		return nil, t.work.Err()
	}
	w := t.work
	d.watch(t)
	return w, nil
}

// startOnDevice numbers and records t, unless the backend refuses it.
func (t *task) startOnDevice() error {
	d := t.group
	err := d.holding(func() (err error) {
		if t.op.Kind.IsCollective() {
			t.op.Seq = d.numbered + 1
		}
		if t.execution, err = d.comm.Start(&t.op); err != nil {
			if d.comm.Err() != nil {
				err = d.fail(err)
			}
			return err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		if t.op.Kind.IsCollective() {
			d.numbered++
			d.issued++
		}
		d.pending++
		t.issued = d.recorder.clock.Now()
		t.started = t.issued
		d.recorder.add(t)
		return nil
	})
	if err != nil {
		return d.opError(t.name(), 0, err)
	}
	t.work, t.promise = work.New[Result](t.timeout, t)
	return nil
}

func (t *task) awaitLaunch() error {
	execution := t.execution.(backends.DeviceExecution)
	var interruption error
	for waited := time.Duration(0); ; {
		patience := min(slice, t.timeout)
		launched, err := execution.Launch(patience)
		switch {
		case err != nil && interruption != nil:
			return &cancelled{err, []error{interruption}}
		case launched || err != nil:
			return err
		}
		t.noteStall()
		waited += patience
		t.enforce(t.timeout - waited)
		if t.placement.interrupt != nil && interruption == nil {
			if interruption = t.placement.interrupt(); interruption != nil {
				t.group.Abort(interruption.Error())
			}
		}
	}
}

// A watchKey names operations that the device runs in order, so that one goroutine can wait for each in turn.
type watchKey struct {
	peer   int // of a message, or else -1
	window bool
	stream backends.Stream // of an access to a window
}

// watch has t finished when the device has run it, or failed at its timeout, which runs from when those before it are done.
func (g *Group) watch(t *task) {
	key := watchKey{peer: -1}
	switch op := &t.op; {
	case op.Access != nil:
		key.window, key.stream = true, op.Launch.Stream
	case op.Kind == backends.Send || op.Kind == backends.Recv:
		key.peer = op.Peer
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	queue, running := g.device.watched[key]
	if g.device.watched[key] = append(queue, t); !running {
		go g.watchdog(key) // owned by the pending tasks, for which Close waits
	}
}

func (g *Group) watchdog(key watchKey) {
	for t := g.nextWatched(key); t != nil; t = g.nextWatched(key) {
		err := t.complete()
		if err == nil {
			t.promise.Measure(t.execution.(backends.DeviceExecution).Elapsed())
		}
		if callbacks := t.finish(err); callbacks != nil {
			go callbacks() // they may wait for a later operation
		}
		if err != nil {
			// The stream goes on, and the program may use the outputs before it next calls lccl.
			g.device.logged.Do(func() { slog.Error(t.work.Err().Error() + "; its outputs on the GPU are undefined") })
		}
	}
}

func (g *Group) nextWatched(key watchKey) *task {
	g.mu.Lock()
	defer g.mu.Unlock()
	queue := g.device.watched[key]
	if len(queue) == 0 {
		delete(g.device.watched, key)
		return nil
	}
	t := queue[0]
	queue[0], g.device.watched[key] = nil, queue[1:]
	return t
}
