package main

// #cgo LDFLAGS: -Wl,--wrap=pthread_create -Wl,--wrap=mmap -Wl,--wrap=malloc
// #include "bridge.h"
import "C"

import (
	"runtime"
	"strings"
	"sync"

	"lccl/backends"
)

const (
	// minProcessors is not about parallelism. Each thread that waits in the kernel,
	// or has called in from C, keeps one of Go's processors for up to 10 ms, and
	// with none to spare a background operation would wait that long to start.
	minProcessors = 8
	// sharedProcessors is the most that a large host adds to one for each group: enough for the
	// helpers of a large operation. Each processor may take a thread, so there are no more.
	sharedProcessors = 15
	// runtimeThreads are those that need no processor: Go's monitor, its template for new
	// threads, its poller, and one in a system call of a store.
	runtimeThreads = 4
	// groupThreads are those that one group may have waiting in the kernel: for its
	// collectives, its messages and its windows.
	groupThreads = 3
)

// cores is Go's own choice of processors, which follows the affinity mask and $GOMAXPROCS.
var cores = runtime.GOMAXPROCS(0)

var reserved struct {
	sync.Mutex
	// building counts the groups that are being made, and so are not yet in the table.
	building int
	// forGroups is the most threads that the runtime and the groups have been given.
	forGroups int
	// forCallbacks counts those that callbacks have been given beyond firstCallbackThreads.
	forCallbacks int
}

func reserveThreads(forGroups, forCallbacks int) bool {
	if C.bridge_reserve_threads(C.int(forGroups+firstCallbackThreads+forCallbacks)) != C.LCCL_OK {
		return false
	}
	reserved.forGroups, reserved.forCallbacks = forGroups, forCallbacks
	return true
}

// reserveForCallback reports whether it could add a thread for callbacks.
func reserveForCallback() bool {
	reserved.Lock()
	defer reserved.Unlock()
	return firstCallbackThreads+reserved.forCallbacks < maxCallbackThreads &&
		reserveThreads(reserved.forGroups, reserved.forCallbacks+1)
}

// reserveForGroup sets aside the threads and address space that Go's runtime may want for one more
// group, because the runtime ends the process if it is refused either. Unless it fails, the caller
// calls done once the group is in the table, or has failed.
func reserveForGroup() (done func(), err error) {
	reserved.Lock()
	defer reserved.Unlock()
	n := len(groups.all()) + reserved.building + 1
	processors := max(runtime.GOMAXPROCS(0), min(cores, sharedProcessors+n))
	threads := max(reserved.forGroups, processors+runtimeThreads+n*groupThreads)

	// An export keeps to its caller's thread, which is where the last error is.
	if C.bridge_reserve_address_space(0) != C.LCCL_OK || !reserveThreads(threads, reserved.forCallbacks) {
		reason := strings.TrimPrefix(C.GoString(C.lccl_last_error()), "lccl: ")
		return nil, backends.Faultf(backends.ErrSystem, nil, "%s", reason)
	}
	runtime.GOMAXPROCS(processors)
	reserved.building++
	return func() {
		reserved.Lock()
		defer reserved.Unlock()
		reserved.building--
	}, nil
}
