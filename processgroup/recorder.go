package processgroup

import (
	"cmp"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/clock"
	"lccl/internal/trace"
)

const recorded = trace.Capacity

// A recorder is the ring of a group's last operations. The group's mu guards it.
type recorder struct {
	clock *clock.Ticker
	ring  *[recorded]record // nil until the first operation
	count uint64
}

type record struct {
	issued, started, ended clock.Tick
	seq                    uint64
	inBytes, outBytes, tag int
	peer, laggard          int32
	kind                   backends.Kind
	dtype                  backends.DType
	reduce                 backends.ReduceOp
	label                  label
	failed                 bool
}

func (r *recorder) next() *record {
	if r.ring == nil {
		r.ring = new([recorded]record)
	}
	r.count++
	return &r.ring[(r.count-1)%recorded]
}

// addInstant records an all-reduce that took too little time to be worth a second look at the clock.
func (r *recorder) addInstant(at clock.Tick, seq uint64, size int, dtype backends.DType, op backends.ReduceOp) {
	entry := r.next()
	*entry = record{}
	entry.issued, entry.started, entry.ended, entry.seq = at, at, at, seq
	entry.inBytes, entry.outBytes = size, size
	entry.kind, entry.dtype, entry.reduce = backends.AllReduce, dtype, op
}

// add gives t a record.
func (r *recorder) add(t *task) *record {
	t.ticket = r.count
	op, entry := &t.op, r.next()
	entry.issued, entry.started, entry.ended, entry.seq = t.issued, t.started, 0, op.Seq
	entry.inBytes, entry.outBytes, entry.tag = op.In.Size(), op.Out.Size(), op.Tag
	entry.peer, entry.laggard = int32(op.Peer), 0
	entry.kind, entry.dtype, entry.reduce = op.Kind, op.DType, op.Reduce
	entry.label, entry.failed = t.label, false
	return entry
}

// of returns t's record. One that has outlasted the whole ring is of all the more interest, so it is added again.
func (r *recorder) of(t *task) *record {
	if r.count-t.ticket > recorded || r.ring == nil {
		return r.add(t)
	}
	return &r.ring[t.ticket%recorded]
}

// end records that t has ended.
func (r *recorder) end(t *task, err error) {
	entry := r.of(t)
	entry.ended, entry.failed = r.clock.Now(), err != nil
	entry.peer, entry.laggard = int32(t.op.Peer), int32(t.op.Laggard)
}

// operations returns what is recorded, the latest first.
func (r *recorder) operations() []trace.Operation {
	operations, calendar := make([]trace.Operation, min(r.count, recorded)), r.clock.Calendar()
	for i := range operations {
		operations[i] = r.ring[(r.count-1-uint64(i))%recorded].operation(calendar)
	}
	slices.SortStableFunc(operations, func(a, b trace.Operation) int { return cmp.Compare(b.IssuedNs, a.IssuedNs) })
	return operations
}

func (r *record) operation(calendar func(clock.Tick) time.Time) trace.Operation {
	unixNano := func(at clock.Tick) int64 {
		if at == 0 {
			return 0
		}
		return calendar(at).UnixNano()
	}
	o := trace.Operation{
		Seq: r.seq, Name: r.kind.String(), Tag: r.tag,
		IssuedNs: unixNano(r.issued), StartedNs: unixNano(r.started), EndedNs: unixNano(r.ended),
	}
	switch {
	case r.failed:
		o.State = trace.Failed
	case r.ended != 0:
		o.State = trace.Done
	case r.started != 0:
		o.State = trace.Running
	default:
		o.State = trace.Queued
	}
	traits := r.kind.Traits()
	if r.laggard != 0 {
		o.WaitedFor = new(int(r.laggard - 1))
	} else if traits.HasPeer && !traits.Collective && o.State != trace.Done && r.peer != AnySource {
		o.WaitedFor = new(int(r.peer))
	}
	if r.label != 0 {
		if o.Name = labels[r.label]; r.label != permute {
			return o
		}
	}
	if r.dtype != 0 {
		o.DType, o.Inputs, o.Outputs = r.dtype.String(), r.inBytes/r.dtype.Size(), r.outBytes/r.dtype.Size()
	}
	if r.reduce != 0 {
		o.Reduce = r.reduce.String()
	}
	if traits.HasPeer && r.kind != backends.WaitSignal {
		o.Peer = new(int(r.peer))
	}
	return o
}
