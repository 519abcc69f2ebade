package main

// #include "bridge.h"
// extern char **environ;
import "C"

import (
	"unsafe"

	"lccl/backends/lccl"
)

//export lcclgo_describe
func lcclgo_describe(out **C.char) C.lccl_status {
	return exportText(out, "json", func() ([]byte, error) { return lccl.Describe(environment()) })
}

// environment returns the process's as it is now, like getenv.
func environment() (entries []string) {
	for p := C.environ; p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		entries = append(entries, C.GoString(*p))
	}
	return entries
}
