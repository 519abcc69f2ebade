package main

// #include "bridge.h"
import "C"

import (
	"errors"
	"sync"
	"unsafe"

	"lccl/processgroup"
)

//export lcclgo_group_destroy
func lcclgo_group_destroy(handle C.lccl_group) C.lccl_status { return destroy(handle, interrupter{}) }

// The context is passed by its address, as it need not be a valid pointer.
//
//export lcclgo_group_shutdown
func lcclgo_group_shutdown(handle C.lccl_group, interrupted C.interrupted_callback, context *unsafe.Pointer) C.lccl_status {
	return destroy(handle, interrupter{interrupted, context})
}

func destroy(handle C.lccl_group, stop interrupter) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		// The handle outlives the wait, so that callbacks can use it meanwhile.
		closeErr := stop.run(g.Shutdown)
		_, err := groups.remove(uint64(handle))
		return errors.Join(closeErr, err)
	})
}

var leaveGroupsAtExit = sync.OnceFunc(func() { C.bridge_leave_groups_at_exit() })

//export lcclgo_leave_groups
func lcclgo_leave_groups() C.lccl_status {
	var leaving sync.WaitGroup
	for _, g := range groups.all() {
		leaving.Go(func() {
			export(func() error {
				g.Exit(func() { C.bridge_still_leaving() })
				return nil
			})
		})
	}
	leaving.Wait()
	return C.LCCL_OK
}
