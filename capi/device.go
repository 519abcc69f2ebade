package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"lccl/backends"
	"lccl/processgroup"
)

func interrupterOf(launch *C.lccl_launch) interrupter {
	return interrupter{launch.interrupted, &launch.interrupted_context}
}

// These are the sizes of lccl_launch and lccl_group_options in lccl 0.1.0.
const (
	firstLaunchSize  = C.size_t(unsafe.Offsetof(C.lccl_launch{}.deterministic))
	firstOptionsSize = C.size_t(unsafe.Offsetof(C.lccl_group_options{}.nccl_config))
)

func checkLaunch(launch *C.lccl_launch) error {
	return checkStruct(launch, "lccl_launch", firstLaunchSize)
}

func launchOptions(launch *C.lccl_launch) (o processgroup.LaunchOptions) {
	if launch.size == firstLaunchSize {
		return o
	}
	o.Deterministic, o.Captured = launch.deterministic != 0, (*bool)(unsafe.Pointer(launch.captured))
	if launch.allocate != nil {
		o.Allocate = func(size int) (uintptr, error) {
			if memory := C.bridge_allocate(launch, C.size_t(size)); memory != 0 {
				return uintptr(memory), nil
			}
			return 0, fmt.Errorf("%w: the program's allocator has no %d bytes for a copy of the tensors", backends.ErrSystem, size)
		}
	}
	if failing, context := launch.failing, C.uintptr_t(address(&launch.failing_context)); failing != nil {
		o.Failing = func(err error) {
			message := C.CString(messageOf(err))
			defer C.free(unsafe.Pointer(message))
			C.bridge_failing(failing, context, message, cBool(errors.Is(err, backends.ErrInReplay)))
		}
	}
	return o
}

func ncclConfigIn(options *C.lccl_group_options) (map[string]string, error) {
	if err := checkStruct(options, "lccl_group_options", firstOptionsSize); err != nil || options.size == firstOptionsSize {
		return nil, err
	}
	settings, err := array(&options.nccl_config, options.num_nccl_config, "nccl_config")
	config := map[string]string{}
	for _, s := range settings {
		if s.name == nil || s.value == nil {
			return nil, null("a name or a value of nccl_config")
		}
		config[C.GoString(s.name)] = C.GoString(s.value)
	}
	return config, err
}
