package gpu

import (
	"lccl/backends"
	"lccl/backends/internal/ptx"
)

// takeLatch gives the execution a latch, if it needs one, and sees to it that someone will open that.
func (e *execution) takeLatch() (err error) {
	op, l, alone := e.op, e.link, e.comm.Size() == 1
	_, spoils := e.slot.provider.(Spoiler)
	confirms := spoils && op.Access == nil && !alone
	compared := op.Access == nil && op.Kind != backends.Send && !alone
	if e.fills = fillsOf(op, e.comm.Rank()); !confirms && !compared && len(e.fills) == 0 {
		return nil
	}
	if e.latch, err = e.comm.latches.take(); err != nil {
		return err
	}
	switch {
	case confirms:
		e.confirmation = l.checker.submit(op, l.members, e.latch, true)
		return nil
	case compared && op.Kind.IsCollective():
		l.checker.submit(op, l.members, e.latch, false)
	}
	if !compared || e.comparing.isOver() {
		e.comm.latches.open(e.latch)
	}
	return nil
}

// placeLatch puts the latch, if there is one, on the stream.
func (e *execution) placeLatch() error {
	if e.latch == nil {
		return nil
	}
	argument := e.comm.latches.argument(e.latch, e.confirmation != nil)
	argument.Stop = e.form.Stop
	if e.op.Kind == backends.Send { // it has no output, and its latch only says that it has ended
		argument.Value = 0
	}
	return e.slot.kernels.Latch(e.flattener.stream, argument, e.fills)
}

// fillUnsealed stands in for the latch, and the end, of an operation that has failed in the middle of its launch.
func (e *execution) fillUnsealed() {
	if !e.enqueued || e.end != nil || len(e.fills) == 0 {
		return
	}
	_ = e.comm.device.Do(func() (err error) { // a context that has failed runs nothing more
		if err = e.slot.kernels.Latch(e.flattener.stream, ptx.Latch{}, e.fills); err == nil {
			e.end, err = e.comm.marks.record(e.flattener.stream)
		}
		return err
	})
}

// confirmed reports whether the operation has any confirmation that it needs, or why it never will.
// The comparison goes first, as it has better words.
func (e *execution) confirmed() (bool, error) {
	if e.confirmation == nil {
		return true, nil
	}
	outcome := e.confirmation.outcome.Load()
	if outcome == nil || *outcome != nil && !e.comparing.isOver() {
		return false, nil
	}
	return true, e.judge(*outcome)
}
