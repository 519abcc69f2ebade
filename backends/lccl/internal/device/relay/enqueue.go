package relay

import (
	"errors"

	"lccl/backends"
	"lccl/backends/internal/gpu"
)

func (e *engine) Enqueue(op *gpu.Op) error {
	var j job
	switch {
	case op.Kind == backends.Batch:
		j = e.planBatch(op)
	case op.Kind.IsCollective():
		j = e.planCollective(op)
	default:
		return backends.Faultf(backends.ErrUnsupported, nil, "%v cannot go through host memory", op.Kind)
	}
	op.Stop = e.copier.stop.Pointer
	count := j.commands()
	first, err := e.copier.reserve(count)
	if _, leftToPoll := errors.AsType[*gpu.Mismatch](err); leftToPoll {
		return nil
	}
	if err != nil {
		return err
	}
	// The proxy comes first: the driver's queue can fill, and then only the proxy can drain it.
	e.mu.Lock()
	if e.jobs = append(e.jobs, j); len(e.jobs) == 1 {
		e.proxy.Go(func() { e.serve(j) })
	}
	e.mu.Unlock()
	if err := e.copier.enqueue(op.Stream, first, count, e.onDevice(op.Timeout)); err != nil {
		e.fail(err)
		return *e.failure.Load()
	}
	return nil
}
