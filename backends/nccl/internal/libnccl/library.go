// Package libnccl is a small binding of NCCL, which it opens at first use.
// Nothing else here may be called until [Load] has succeeded.
package libnccl

// #cgo LDFLAGS: -ldl
// #include "api.h"
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"lccl/backends"
	"lccl/internal/cuda"
)

// A Version is major×10000 + minor×100 + patch.
type Version int

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v/10000, v/100%100, v%100) }

// A Library describes the NCCL of this process.
type Library struct {
	Version Version
	// CanShrink says whether it has [Comm.Revoke] and [Comm.Shrink].
	CanShrink bool

	handle unsafe.Pointer
	path   string
}

var loaded struct {
	sync.Mutex
	library *Library
}

// Load opens NCCL, or fails with [backends.ErrUnsupported]. A failure is not
// remembered, since the program may yet load the library.
//
// It refuses a version before 2.27, where a job belongs to the thread that began it, and no other may poll or abort it.
func Load() (*Library, error) {
	loaded.Lock()
	defer loaded.Unlock()
	if loaded.library != nil {
		return loaded.library, nil
	}
	handle, path, err := cuda.OpenLibrary("libnccl.so.2", "nccl")
	if err != nil {
		return nil, err
	}
	if missing := C.api_resolve(handle); missing != nil {
		return nil, backends.Faultf(backends.ErrUnsupported, nil,
			"lccl needs NCCL %v or later, but there is no %s in %s", Version(C.API_CONFIG_VERSION), C.GoString(missing), path)
	}
	var version C.int
	if err := check("ncclGetVersion", C.api_ncclGetVersion(&version)); err != nil {
		return nil, err
	}
	if version < C.API_CONFIG_VERSION {
		return nil, backends.Faultf(backends.ErrUnsupported, nil,
			"lccl needs NCCL %v or later, but %s is %v", Version(C.API_CONFIG_VERSION), path, Version(version))
	}
	loaded.library = &Library{Version: Version(version), CanShrink: C.api_has_optional() != 0, handle: handle, path: path}
	return loaded.library, nil
}

// ErrInProgress means that a thread of NCCL's is still at work on a call. Until [Comm.State]
// says otherwise, only that and [Comm.Abort] may be called on the communicator.
var ErrInProgress = errors.New("in progress")

// nonBlocking is set once NCCL has shown that NCCL_COMM_BLOCKING=0, which it reads once, overrides what it is asked for.
var nonBlocking atomic.Bool

// An Error is a failure that NCCL has reported.
type Error struct {
	class error
	text  string
}

func (e *Error) Error() string { return e.text }

// Unwrap returns [backends.ErrPeerLost], [backends.ErrTimeout] or [backends.ErrSystem].
func (e *Error) Unwrap() error { return e.class }

func check(what string, result C.int) error {
	class := backends.ErrSystem
	switch result {
	case C.apiSuccess:
		return nil
	case C.apiInProgress:
		nonBlocking.Store(true)
		return ErrInProgress
	case C.apiRemoteError:
		class = backends.ErrPeerLost
	case C.apiTimeout:
		class = backends.ErrTimeout
	}
	text := what + ": " + C.GoString(C.api_ncclGetErrorString(result))
	// NCCL keeps one message for the whole process, so it may be about something else.
	if last := strings.TrimSpace(C.GoString(C.api_ncclGetLastError(0))); last != "" {
		text += "; NCCL's last warning: " + last
	}
	return &Error{class, text}
}
