package recorder

import (
	"time"

	"lccl/backends"
	"lccl/internal/clock"
	"lccl/internal/fastpath"
	"lccl/internal/laggard"
	"lccl/internal/trace"
)

// A Label names an operation that goes by another name than that of its kind.
type Label uint8

// The labels. Zero is none.
const (
	Split Label = iota + 1
	CreateWindow
	Permute
)

// Name returns that of an operation with this label.
func (l Label) Name(kind backends.Kind) string {
	if l == 0 {
		return kind.String()
	}
	return [...]string{Split: "split", CreateWindow: "create_window", Permute: "permute"}[l]
}

// A Recorder is one ring.
type Recorder struct {
	clock *clock.Ticker
	ring  *[trace.Capacity]record // nil until the first operation
	count uint64
	counters
}

// An Entry is an unfinished operation, as the recorder knows it.
type Entry struct {
	Op    *backends.Op
	Label Label
	// Issued is set by the recorder.
	Issued clock.Tick
	// Unawaited tells Stall that the program is not waiting for the operation.
	Unawaited bool

	timed   bool // it is one of the recorder's awaited operations
	started clock.Tick
	ticket  uint64
}

type record struct {
	issued, started, ended clock.Tick
	seq                    uint64
	inBytes, outBytes, tag int
	peer, laggard          int32
	kind                   backends.Kind
	dtype                  backends.DType
	reduce                 backends.ReduceOp
	label                  Label
	failed, unawaited      bool
}

// New returns an empty recorder.
func New() Recorder { return Recorder{clock: clock.Fastest()} }

// Now reads the recorder's clock.
func (r *Recorder) Now() clock.Tick { return r.clock.Now() }

// Count returns how many records have been made.
func (r *Recorder) Count() uint64 { return r.count }

func (r *Recorder) next() *record {
	if r.ring == nil {
		r.ring = new([trace.Capacity]record)
	}
	r.count++
	return &r.ring[(r.count-1)%trace.Capacity]
}

// Instant records an operation that has succeeded in too little time to be worth a second look at the clock.
func (r *Recorder) Instant(at clock.Tick, seq uint64, call *fastpath.Call, inBytes, outBytes int) {
	to := r.next()
	to.issued, to.started, to.ended, to.seq = at, at, at, seq
	to.inBytes, to.outBytes, to.tag = inBytes, outBytes, call.Tag
	to.peer, to.laggard = int32(call.Peer), 0
	to.kind, to.dtype, to.reduce = call.Kind, call.DType, call.Reduce
	to.label, to.failed, to.unawaited = 0, false, false
	r.finished(to)
}

// Issue records an operation that has to wait for its start.
func (r *Recorder) Issue(e *Entry) {
	e.Issued = r.Now()
	r.add(e)
}

// Start records an operation's start and number, and its issue too if that is not recorded.
func (r *Recorder) Start(e *Entry) {
	if e.started = r.Now(); e.Issued == 0 {
		e.Issued = e.started
		r.add(e)
	} else {
		to := r.of(e)
		to.started, to.seq = e.started, e.Op.Seq
	}
	r.setAwaited(e, true, e.started)
}

// Unstart takes back Start.
func (r *Recorder) Unstart(e *Entry) {
	to := r.of(e)
	e.started, to.started, to.seq = 0, 0, 0
	r.setAwaited(e, false, r.Now())
}

// Stall records whom an operation is waiting for.
func (r *Recorder) Stall(e *Entry) {
	to := r.of(e)
	to.laggard, to.unawaited = int32(*laggard.Of(e.Op)), e.Unawaited
	r.setAwaited(e, !e.Unawaited, r.Now())
}

// End records an operation's end.
func (r *Recorder) End(e *Entry, err error) {
	if e.Issued == 0 { // it has failed while starting
		r.Start(e)
	}
	to := r.of(e)
	to.ended, to.failed, to.unawaited = r.Now(), err != nil, false
	to.peer, to.laggard = int32(e.Op.Peer), int32(*laggard.Of(e.Op))
	if r.setAwaited(e, false, to.ended); err == nil {
		r.finished(to)
	}
}

func (r *Recorder) add(e *Entry) *record {
	e.ticket = r.count
	op, to := e.Op, r.next()
	to.issued, to.started, to.ended, to.seq = e.Issued, e.started, 0, op.Seq
	to.inBytes, to.outBytes, to.tag = op.In.Size(), op.Out.Size(), op.Tag
	to.peer, to.laggard = int32(op.Peer), 0
	to.kind, to.dtype, to.reduce = op.Kind, op.DType, op.Reduce
	to.label, to.failed, to.unawaited = e.Label, false, false
	return to
}

// of returns e's record. One that has outlasted the whole ring is of all the more interest, so it is added again.
func (r *Recorder) of(e *Entry) *record {
	if r.count-e.ticket > trace.Capacity {
		return r.add(e)
	}
	return &r.ring[e.ticket%trace.Capacity]
}

// Totals returns those of the operations that have been used, by name.
func (r *Recorder) Totals() map[string]Total {
	totals := map[string]Total{}
	for i, total := range r.totals {
		if total.Count > 0 {
			totals[Label(max(i-firstLabel, 0)).Name(backends.Kind(i))] = total
		}
	}
	return totals
}

// Waited returns the time in which some operation was under way, but for messages that no one waited for.
func (r *Recorder) Waited() time.Duration {
	now, calendar := r.Now(), r.clock.Calendar()
	if r.awaited > 0 {
		r.ticks, r.since = r.ticks+max(now-r.since, 0), now
	}
	// Each tick is converted once. The rate is an estimate that changes, and the result must never fall.
	r.waited, r.ticks = r.waited+calendar(now).Sub(calendar(now-r.ticks)), 0
	return r.waited
}
