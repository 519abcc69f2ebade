package main

// #include "bridge.h"
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"lccl/backends"
	"lccl/processgroup"
)

//export lcclgo_group_connect_device
func lcclgo_group_connect_device(handle C.lccl_group, launch *C.const_launch) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if err := checkStruct(launch, "lccl_launch"); err != nil {
			return err
		}
		return interrupterOf(launch).run(func(ctx context.Context) error { return g.ConnectDevice(ctx, int(launch.device)) })
	})
}

//export lcclgo_group_describe_device
func lcclgo_group_describe_device(handle C.lccl_group, device C.int, text **C.char) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if text == nil {
			return null("text")
		}
		*text = C.CString(g.DescribeDevice(int(device)))
		return nil
	})
}

func interrupterOf(launch *C.lccl_launch) interrupter {
	return interrupter{launch.interrupted, &launch.interrupted_context}
}

// address reads a pointer that Go must not see as one: a stream's handle may be 1.
func address(p *unsafe.Pointer) uintptr { return *(*uintptr)(unsafe.Pointer(p)) }

func translateLaunch(r *processgroup.Request, c *C.lccl_request) error {
	launch := c.launch
	if err := checkStruct(launch, "lccl_launch"); err != nil {
		return err
	}
	if err := translateOperation(r, c, true); err != nil {
		return err
	}
	*r = r.OnStream(int(launch.device), backends.Stream(address(&launch.stream)))
	return nil
}

func translateBatch(r *processgroup.Request, c *C.lccl_request) error {
	if _, err := array(&c.messages, c.num_messages, "messages"); err != nil {
		return err
	}
	var messages []processgroup.Request
	for i := range int(c.num_messages) {
		var m processgroup.Request
		message := (*C.lccl_request)(unsafe.Add(unsafe.Pointer(c.messages), i*int(c.messages.size)))
		err := checkRequest(message)
		switch {
		case err != nil:
		case message.kind != C.LCCL_SEND && message.kind != C.LCCL_RECV:
			err = invalidf("a batch has only sends and receives, not kind %d", message.kind)
		default:
			err = translateOperation(&m, message, true)
		}
		if err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
		messages = append(messages, m)
	}
	*r = processgroup.Batch(messages...)
	return nil
}

func deviceBuffer(t *C.lccl_tensor) (b backends.Buffer, err error) {
	if b, err = flatBuffer(nil, 0, t.dtype); err != nil {
		return b, err
	}
	switch {
	case t.ndim != 0:
		return b, invalidf("a tensor on a GPU cannot have strides")
	case t.count > addressSpace:
		return b, invalidf("a count of %d %v overflows", t.count, b.DType())
	}
	return backends.DeviceMemory(address(&t.data), int(t.count), b.DType())
}
