package recorder

import (
	"cmp"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/clock"
	"lccl/internal/trace"
)

// A Snapshot is a copy of some records. It is quick to take, and is read without the recorder's owner.
type Snapshot struct {
	records  []record
	calendar func(clock.Tick) time.Time
}

// Snapshot copies the latest records, as many as depth, and any earlier ones that have not ended.
func (r *Recorder) Snapshot(depth int) Snapshot {
	held := int(min(r.count, trace.Capacity))
	s := Snapshot{make([]record, 0, min(held, max(depth, 0))), r.clock.Calendar()}
	for i := range held {
		if from := &r.ring[(r.count-1-uint64(i))%trace.Capacity]; i < depth || from.ended == 0 {
			s.records = append(s.records, *from)
		}
	}
	return s
}

// Operations returns the records, the latest first.
func (s Snapshot) Operations() []trace.Operation {
	operations := make([]trace.Operation, len(s.records))
	for i := range operations {
		operations[i] = s.records[i].operation(s.calendar)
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
		Seq: r.seq, Name: r.label.Name(r.kind), Tag: r.tag, Unawaited: r.unawaited,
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
	} else if traits.HasPeer && !traits.Collective && o.State != trace.Done && r.peer != backends.AnySource {
		o.WaitedFor = new(int(r.peer))
	}
	if r.label != 0 && r.label != Permute {
		return o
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
