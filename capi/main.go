package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"runtime"
	"time"
	"unsafe"

	_ "lccl/capi/internal/filelimit" // Its init puts back the limit on open files.
	"lccl/internal/descriptors"
	"lccl/internal/setting"
	"lccl/internal/threads"
)

func init() {
	runtime.GOMAXPROCS(minProcessors)
	time.Sleep(time.Nanosecond) // The first timer opens the poller, for which runtime.c has found room.
	threads.Take = takeCallbackThread
	setting.Environ = environment
	descriptors.Observe(func(fd int, open bool) { C.bridge_own_descriptor(C.int(fd), cBool(open)) })
}

func main() {}

// lcclgo_attach is called for what entering Go does: it binds the thread to the runtime.
//
//export lcclgo_attach
func lcclgo_attach() {}

// getenv reads the process's environment as it is now. Go's own copy is from when it was loaded.
func getenv(name string) string {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	return C.GoString(C.getenv(cName))
}

func cBool(b bool) C.int {
	if b {
		return 1
	}
	return 0
}
