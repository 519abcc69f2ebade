package processgroup

import (
	"errors"
	"time"

	"lccl/backends"
	"lccl/internal/bug"
	"lccl/internal/clock"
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

// slice is the longest that a task is advanced between looks at its deadline,
// and that a synchronous call holds on to its caller.
const slice = 100 * time.Millisecond

// A task is an accepted operation.
type task struct {
	Request
	group *Group
	// exclusive, if set, is run instead of an operation, with no collective beside it.
	exclusive func() error

	origin origin
	// patient is set if the task's timeout runs only while someone waits for it.
	patient bool
	waitClock
	brake
	overlap

	// These are set before anyone has the Work. Whoever stops unclaimed sees to it that the task is run.
	inQueue   bool
	unclaimed *time.Timer
	// The group's mu guards these, which are for its recorder.
	issued, started clock.Tick
	ticket          uint64
	// Whoever drives the task owns these.
	execution backends.Execution
	copies    copies
	hopeless  error // why it can never finish; guarded by advancing
	work      *Work // nil while the task is on its caller's thread
	promise   work.Promise[Result]
	harmless  bool // its failure leaves the group usable
	// The root group's mu guards these: its outcome is sure to reach the program; it is counted in [unseen].lost.
	reported, lost bool
	// isWait is set for a receive, or a wait for a signal, on the host.
	isWait bool
}

// A label names an operation that goes by another name than that of its kind.
type label uint8

const (
	splitGroup label = iota + 1
	createWindow
	permute
)

var labels = [...]string{splitGroup: "split", createWindow: "create_window", permute: "permute"}

func (r *Request) name() string {
	if r.label != 0 {
		return labels[r.label]
	}
	return r.op.Kind.String()
}

// advance starts the task if need be, and runs it for about patience.
func (t *task) advance(patience time.Duration) (done bool, err error) {
	defer func() {
		if p := recover(); p != nil {
			done, err = true, bug.Error(p)
		}
		if done && t.copies.memory != nil {
			if err == nil {
				err = t.copies.deliver()
			}
			t.copies.release()
		}
	}()
	if t.execution == nil {
		if t.exclusive != nil {
			t.noteStart()
			return true, t.exclusive()
		}
		if err := t.start(); err != nil {
			return true, err
		}
	}
	return t.execution.Advance(patience)
}

// noteStart comes after the backend's Start, and so takes its time while the first message travels.
func (t *task) noteStart() {
	t.group.mu.Lock()
	t.recordStart()
	t.group.mu.Unlock()
}

func (t *task) recordStart() {
	g := t.group
	if t.started = g.recorder.clock.Now(); t.issued == 0 {
		t.issued = t.started
		g.recorder.add(t)
	} else {
		entry := g.recorder.of(t)
		entry.started, entry.seq = t.started, t.op.Seq
	}
}

// noteStall lets the recorder know whom the task is waiting for.
func (t *task) noteStall() {
	t.group.mu.Lock()
	defer t.group.mu.Unlock()
	t.group.recorder.of(t).laggard = int32(t.op.Laggard)
}

// noteEnd comes before report, which may dump the recorder.
func (t *task) noteEnd(err error) {
	t.group.mu.Lock()
	defer t.group.mu.Unlock()
	t.group.recorder.end(t, err)
}

func (t *task) start() (err error) {
	g := t.group
	if t.op.Kind.IsCollective() {
		g.numbered++
		t.op.Seq = g.numbered
	}
	if err = t.copies.untangle(&t.op, g.rank, g.size); err == nil {
		t.execution, err = g.comm.Start(&t.op)
	}
	t.noteStart()
	return err
}

// background gives the task a Work, so that it can outlive its caller.
func (t *task) background() { t.work, t.promise = work.New[Result](t.timeout, t) }

// step is advance for a task in the background, which keeps to its deadline.
func (t *task) step(patience time.Duration) (done bool, err error) {
	if !t.beginStep(patience) {
		return false, nil
	}
	defer t.advancing.Unlock()
	left := t.timeLeft()
	if t.over, err = t.advance(max(min(patience, left), 0)); t.over {
		return true, err
	}
	if patience > 0 {
		t.noteStall()
	}
	if t.hopeless != nil {
		t.group.comm.Abort(t.hopeless)
	}
	t.enforce(left)
	if t.group.root().leaving.Load() {
		t.reviewAtClose()
	}
	return false, nil
}

// timeLeft starts the task's clock if need be, and reads it.
func (t *task) timeLeft() time.Duration {
	deadline, started := t.work.Deadline()
	switch {
	case !started:
		t.promise.Start(0)
		return t.timeout
	case t.patient:
		return t.timeout - t.waited()
	}
	return time.Until(deadline)
}

// deviceOvertime is how long a GPU may outlast a timeout if no rank is known to be late.
// Unlike the host's engine, it cannot tell slow from stuck.
const deviceOvertime = 3 * time.Second

// enforce aborts the communicator if an unfinished task has no time left.
func (t *task) enforce(left time.Duration) {
	if left > 0 {
		return
	}
	late, who := t.execution.Awaited()
	onlySlow := len(late) == 0 && t.op.Kind.IsCollective()
	if !onlySlow || t.op.Launch != nil && left <= -deviceOvertime {
		t.group.comm.Abort(backends.Faultf(backends.ErrTimeout, late,
			"%s reached its timeout of %v waiting for %s", t.name(), t.timeout, who))
	}
}

// complete steps the task until it is done.
func (t *task) complete() error {
	t.op.Unattended = true
	for {
		if done, err := t.step(slice); done {
			return err
		}
	}
}

// report turns the error of a task that ran into its caller's, and fails the group with it.
func (t *task) report(err error) error {
	if err == nil {
		return nil
	}
	if t.harmless = t.isHarmless(err); !t.harmless {
		err = t.group.fail(err)
	}
	if t.monitored {
		err = monitoredTimeout(err, t.group.rank, t.timeout)
	}
	return t.group.opError(t.name(), t.op.Seq, err)
}

// isHarmless reports whether the group can go on after t has ended with err.
func (t *task) isHarmless(err error) bool {
	switch {
	case errors.Is(err, errConflict):
		return true
	case !t.isWait:
		return false
	case errors.Is(err, backends.ErrInvalid): // a wait's window was freed under it
		return true
	}
	// The peer has left without sending, which is a failure only if someone was counting on it.
	_, waited := t.state()
	return t.patient && t.work != nil && !waited && errors.Is(err, backends.ErrPeerLost) && t.group.comm.Err() == nil
}

// finish settles the task's Work. If it returns a function, that runs the callbacks.
func (t *task) finish(err error) (callbacks func()) {
	result := Result{Seq: t.op.Seq}
	if t.op.Kind == backends.Recv {
		result.Source = t.op.Peer
	}
	if sparse := t.op.Sparse; sparse != nil {
		result.Rows, result.Values = sparse.SumRows, sparse.Sum
	}
	t.leaveWindow()
	t.noteEnd(err)
	if err = t.report(err); err != nil {
		t.noteFailure(err)
	}
	t.advancing.Lock()
	t.over = true
	t.advancing.Unlock()
	callbacks = t.promise.Finish(result, err)
	t.Request, t.execution, t.origin = Request{}, nil, origin{} // a Work that is kept must not keep the buffers
	t.forgetStall()
	t.group.mu.Lock()
	t.group.endedTask(t)
	t.group.mu.Unlock()
	return callbacks
}
