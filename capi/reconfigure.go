package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"lccl/internal/reconfigure"
)

//export lcclgo_reconfigure_handle
func lcclgo_reconfigure_handle(globalRank C.int, out *C.char) C.lccl_status {
	return export(func() error {
		if out == nil {
			return null("handle")
		}
		handle, err := reconfigure.NewHandle(int(globalRank))
		copy(unsafe.Slice((*byte)(unsafe.Pointer(out)), C.LCCL_RECONFIGURE_HANDLE_SIZE), handle+"\x00")
		return err
	})
}

//export lcclgo_reconfigure_members
func lcclgo_reconfigure_members(own *C.const_char, first *C.const_key, n C.size_t, rank, globalRanks *C.int) C.lccl_status {
	return export(func() error {
		if own == nil || rank == nil {
			return null("own or rank")
		}
		handles, err := texts((**C.char)(first), n, "handles", "a handle")
		if err != nil {
			return err
		}
		out, err := array(&globalRanks, n, "global_ranks")
		if err != nil {
			return err
		}
		position, known, err := reconfigure.Members(C.GoString(own), handles)
		*rank = C.int(position)
		for i := range out {
			if out[i] = -1; known != nil {
				out[i] = C.int(known[i])
			}
		}
		return err
	})
}
