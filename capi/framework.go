package main

// #include "bridge.h"
import "C"

import (
	"sync/atomic"

	"lccl/internal/binding"
	"lccl/internal/queue"
)

//export lcclgo_work_forward
func lcclgo_work_forward(handle C.lccl_work, callback C.lccl_work_callback, context C.uintptr_t) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		if callback == nil {
			return null("callback")
		}
		w.Future().Forward(func(_ any, err error) { callBack(callback, context, err) })
		return nil
	})
}

// A reservation is a place that C has a handle of.
type reservation struct {
	*queue.Place
	entered atomic.Bool
}

//export lcclgo_place_reserve
func lcclgo_place_reserve(handle C.lccl_group, after *C.const_work, n C.size_t, out *C.lccl_place) C.lccl_status {
	return export(func() error {
		handles, err := array(&after, n, "works")
		switch {
		case err != nil:
			return err
		case out == nil:
			return null("place")
		case handle == 0:
			*out = C.lccl_place(places.add(&reservation{Place: new(queue.Place)}))
			return nil
		}
		g, err := groups.get(uint64(handle))
		if err != nil {
			return err
		}
		tasks := make([]*queue.Task, len(handles))
		for i, h := range handles {
			tasks[i], _ = works.get(uint64(h)) // one that has been released is nil
		}
		*out = C.lccl_place(places.add(&reservation{Place: binding.Of(g).Queue.Reserve(tasks...)}))
		return nil
	})
}

//export lcclgo_place_enter
func lcclgo_place_enter(handle C.lccl_place) C.lccl_status {
	return withHandle(places.get, handle, func(place *reservation) error {
		if place.entered.Swap(true) {
			return invalidf("the place has been entered already")
		}
		place.Enter()
		return nil
	})
}

//export lcclgo_place_leave
func lcclgo_place_leave(handle C.lccl_place) C.lccl_status {
	return withHandle(places.get, handle, func(place *reservation) error {
		if !place.IsCurrent() {
			return invalidf("the place is not the last that this thread has entered")
		}
		place.Leave()
		_, err := places.remove(uint64(handle))
		return err
	})
}

//export lcclgo_work_pause
func lcclgo_work_pause(handle C.lccl_work, out *C.lccl_pause) C.lccl_status {
	return withHandle(works.get, handle, func(w *queue.Task) error {
		if out == nil {
			return null("pause")
		}
		resume := w.Pause()
		if *out = 0; resume == nil {
			return queue.ErrPending
		}
		*out = C.lccl_pause(pauses.add(resume))
		return nil
	})
}

//export lcclgo_pause_end
func lcclgo_pause_end(handle C.lccl_pause) C.lccl_status {
	return withHandle(pauses.remove, handle, func(resume func()) error {
		resume()
		return nil
	})
}
