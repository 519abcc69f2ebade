package main

// #include "bridge.h"
import "C"

import (
	"context"
	"math"
	"unsafe"

	"lccl/backends"
	"lccl/processgroup"
)

//export lcclgo_window_create
func lcclgo_window_create(handle C.lccl_group, options *C.const_window_options, out *C.lccl_window) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if out == nil {
			return null("window")
		}
		*out = 0
		o, err := windowOptionsFrom(options)
		if err != nil {
			return &processgroup.OpError{Group: g.Name(), Rank: g.Rank(), Op: "create_window", Err: err}
		}
		caller := interrupter{options.interrupted, &options.interrupted_context}
		if caller.callback == nil && options.launch != nil {
			caller = interrupterOf(options.launch)
		}
		var w *processgroup.Window
		err = caller.run(func(ctx context.Context) (err error) {
			w, err = g.NewWindow(ctx, o)
			return err
		})
		if err == nil {
			*out = C.lccl_window(windows.add(w))
		} else if w != nil {
			w.Release()
		}
		return err
	})
}

func windowOptionsFrom(c *C.lccl_window_options) (o processgroup.WindowOptions, err error) {
	if err = checkStruct(c, "lccl_window_options"); err != nil {
		return o, err
	}
	if o.OnDevice = c.launch != nil; o.OnDevice {
		if err = checkLaunch(c.launch); err != nil {
			return o, err
		}
		o.Device = int(c.launch.device)
	}
	o.DType, o.Count, o.Signals = backends.DType(c.dtype), clamped(c.count), clamped(c.num_signals)
	switch data := address(&c.data); {
	case c.dtype > math.MaxUint8:
		err = invalidf("unknown dtype %d", c.dtype)
	case data == 0:
	case o.OnDevice:
		o.Memory, err = backends.DeviceMemory(data, o.Count, o.DType)
	case c.count == 0: // see array
		o.Memory, err = flatBuffer(nil, 0, c.dtype)
	default:
		o.Memory, err = flatBuffer(c.data, c.count, c.dtype)
	}
	return o, err
}

//export lcclgo_window_get_memory
func lcclgo_window_get_memory(handle C.lccl_window, rank C.int, data *C.uintptr_t) C.lccl_status {
	return withHandle(windows.get, handle, func(w *processgroup.Window) error {
		if data == nil {
			return null("data")
		}
		*data = 0
		memory, mapped, err := w.Memory(int(rank))
		if mapped && memory.OnDevice() {
			for address := range memory.Runs() { // a window is one run, or empty
				*data = C.uintptr_t(address)
			}
		} else if mapped {
			*data = C.uintptr_t(uintptr(unsafe.Pointer(unsafe.SliceData(memory.Flat()))))
		}
		return err
	})
}

//export lcclgo_window_free
func lcclgo_window_free(handle C.lccl_window, interrupted C.interrupted_callback, argument *unsafe.Pointer) C.lccl_status {
	return withHandle(windows.get, handle, func(w *processgroup.Window) error { return interrupter{interrupted, argument}.run(w.Free) })
}

//export lcclgo_window_release
func lcclgo_window_release(handle C.lccl_window) C.lccl_status {
	return withHandle(windows.remove, handle, func(w *processgroup.Window) error {
		w.Release()
		return nil
	})
}
