package main

// #include "bridge.h"
import "C"
import (
	"cmp"
	"math"

	"lccl/backends"
	"lccl/internal/binding"
	"lccl/internal/clock"
	"lccl/internal/queue"
	"lccl/processgroup"
)

var issue = binding.Issue.(binding.IssueFunc[*processgroup.Group, processgroup.Request])

//export lcclgo_run
func lcclgo_run(handle C.lccl_group, request *C.const_request, pending *C.lccl_work) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		var t *queue.Task
		var err error
		if call, out, in, ok := plainCall(g, request); ok {
			t, err = binding.Of(g).Queue.Run(call, out, in)
		} else {
			t, err = issueRequest(g, request, true)
		}
		if t == nil || pending == nil {
			return await(t, err)
		}
		*pending = C.lccl_work(works.add(t))
		return queue.ErrPending
	})
}

//export lcclgo_start
func lcclgo_start(handle C.lccl_group, request *C.const_request, out *C.lccl_work) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if out == nil {
			return null("work")
		}
		*out = 0
		t, err := issueRequest(g, request, false)
		if err == nil {
			*out = C.lccl_work(works.add(t))
		}
		return err
	})
}

//export lcclgo_start_or_finish
func lcclgo_start_or_finish(handle C.lccl_group, request *C.const_request, work *C.lccl_work, info *C.lccl_work_info) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) (err error) {
		if work == nil {
			return null("work")
		}
		*work = 0
		if err := checkStruct(info, "lccl_work_info"); err != nil {
			return err
		}
		var t *queue.Task
		var seq uint64
		began := clock.Now()
		call, out, in, isPlain := plainCall(g, request)
		if isPlain = isPlain && call.Kind != backends.Recv; isPlain {
			t, seq, err = binding.Of(g).Queue.Start(call, out, in)
		} else {
			t, err = issueRequest(g, request, false)
		}
		switch {
		case err != nil:
		case t == nil:
			start, took := C.int64_t(began.Time().UnixNano()), C.int64_t(max(clock.Now().Sub(began), 1))
			*info = C.lccl_work_info{size: info.size, start_ns: start, end_ns: start + took, duration_ns: took, sequence: C.uint64_t(seq)}
		case isPlain && t.HasSucceeded():
			describeWork(t, info)
		default:
			*work = C.lccl_work(works.add(t))
		}
		return err
	})
}

func issueRequest(g *processgroup.Group, c *C.lccl_request, synchronous bool) (*queue.Task, error) {
	var r processgroup.Request
	if err := translate(&r, c); err != nil {
		return nil, inGroup(g, c, err)
	}
	var interrupt func() error
	if c.launch != nil && c.launch.interrupted != nil {
		interrupt = interrupterOf(c.launch).poll
	}
	return issue(g, r, synchronous, interrupt)
}

func inGroup(g *processgroup.Group, request *C.lccl_request, err error) error {
	op := "request"
	if checkRequest(request) == nil && request.kind <= math.MaxUint8 {
		op = cmp.Or(backends.Kind(request.kind).Traits().Name, op)
	}
	return &processgroup.OpError{Group: g.Name(), Rank: g.Rank(), Op: op, Err: err}
}
