package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"math"
	"unsafe"

	"lccl/internal/queue"
	"lccl/processgroup"
)

//export lcclgo_work_wait
func lcclgo_work_wait(handle C.lccl_work, timeout C.int64_t) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		limit, err := waitLimit(timeout)
		if err != nil {
			return err
		}
		return w.Wait(limit)
	})
}

// The context is an integer here, because callers may pass what is not a valid pointer.
//
//export lcclgo_work_on_done
func lcclgo_work_on_done(handle C.lccl_work, callback C.lccl_work_callback, context C.uintptr_t) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		if callback == nil {
			return null("callback")
		}
		w.Future().OnDone(func(_ any, err error) { callBack(callback, context, err) })
		return nil
	})
}

func callBack(callback C.lccl_work_callback, context C.uintptr_t, err error) {
	if err == nil {
		C.bridge_work_done(callback, context, C.LCCL_OK, nil)
		return
	}
	message := C.CString(messageOf(err))
	defer C.free(unsafe.Pointer(message))
	C.bridge_work_done(callback, context, statusOf(err), message)
}

//export lcclgo_work_get_info
func lcclgo_work_get_info(handle C.lccl_work, info *C.lccl_work_info) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		if err := checkStruct(info, "lccl_work_info"); err != nil {
			return err
		}
		describeWork(w, info)
		return nil
	})
}

func describeWork(w *queue.Task, info *C.lccl_work_info) {
	value, _, err := w.Future().Peek()
	start, end := w.Events()
	*info = C.lccl_work_info{size: info.size, start_ns: nanoseconds(start), end_ns: nanoseconds(end)}
	if err == nil {
		result := value.(processgroup.Result)
		duration, _ := w.Duration()
		info.duration_ns, info.sequence = C.int64_t(duration), C.uint64_t(result.Seq)
		info.source, info.num_rows = C.int(result.Source), C.size_t(len(result.Rows))
	}
}

func nanoseconds(e *queue.Event) C.int64_t {
	if at, recorded := e.Time(); recorded {
		return C.int64_t(at.UnixNano())
	}
	return 0
}

//export lcclgo_work_get_rows
func lcclgo_work_get_rows(handle C.lccl_work, n C.size_t, rows *C.int64_t, values unsafe.Pointer) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		result, err := (*processgroup.Work)(w).Result()
		switch {
		case err != nil:
			return err
		case n != C.size_t(len(result.Rows)):
			return invalidf("the result has %d rows, not %d", len(result.Rows), n)
		case rows == nil && n > 0, values == nil && result.Values.Size() > 0:
			return null("rows or values")
		}
		copy(unsafe.Slice((*int64)(unsafe.Pointer(rows)), n), result.Rows)
		result.Values.Load(unsafe.Slice((*byte)(values), result.Values.Size()), 0)
		return nil
	})
}

//export lcclgo_work_release
func lcclgo_work_release(handle C.lccl_work) C.lccl_status {
	return withHandle(works.remove, handle, func(*queue.Task) error { return nil })
}

// await completes a synchronous call, which has a task only if it has not ended.
func await(t *queue.Task, err error) error {
	if t != nil {
		return t.Wait(math.MaxInt64)
	}
	return err
}
