package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"time"
	"unsafe"

	"lccl/backends"
	"lccl/internal/bug"
	"lccl/internal/queue"
	"lccl/processgroup"
	"lccl/store"
)

var (
	errHandle      = errors.New("bad handle")
	errInterrupted = errors.New("interrupted")
)

// statuses is in order of precedence, for an error that is of several classes.
var statuses = []struct {
	class  error
	status C.lccl_status
}{
	{queue.ErrPending, C.LCCL_PENDING},
	{errHandle, C.LCCL_ERROR_HANDLE},
	{errInterrupted, C.LCCL_ERROR_INTERRUPTED},
	{backends.ErrInvalid, C.LCCL_ERROR_INVALID},
	{store.ErrLocation, C.LCCL_ERROR_INVALID},
	{backends.ErrUnsupported, C.LCCL_ERROR_UNSUPPORTED},
	{backends.ErrMismatch, C.LCCL_ERROR_MISMATCH},
	{backends.ErrTimeout, C.LCCL_ERROR_TIMEOUT},
	{context.DeadlineExceeded, C.LCCL_ERROR_TIMEOUT},
	{backends.ErrUnreachable, C.LCCL_ERROR_UNREACHABLE},
	{backends.ErrPeerLost, C.LCCL_ERROR_PEER_LOST},
	{backends.ErrAborted, C.LCCL_ERROR_ABORTED},
	{backends.ErrClosed, C.LCCL_ERROR_CLOSED},
	{backends.ErrSystem, C.LCCL_ERROR_SYSTEM},
	{processgroup.ErrStore, C.LCCL_ERROR_STORE},
}

func statusOf(err error) C.lccl_status {
	for _, s := range statuses {
		if errors.Is(err, s.class) {
			return s.status
		}
	}
	return C.LCCL_ERROR_INTERNAL
}

// messageOf returns text that is safe as a C string, and as UTF-8 for Python.
func messageOf(err error) string {
	message := strings.ToValidUTF8(strings.ReplaceAll(err.Error(), "\x00", `\0`), "?")
	if !strings.HasPrefix(message, "lccl: ") {
		message = "lccl: " + message
	}
	return message
}

// export runs the body of an exported function, and makes its error, or its
// panic, the status and this thread's last error.
func export(body func() error) (status C.lccl_status) {
	defer rescue(&status)
	if err := body(); err != nil {
		return fail(err)
	}
	return C.LCCL_OK
}

// withHandle is export for a function of a handle. Find is the get of the handle's table or, to end the handle, its remove.
func withHandle[H ~uint64, T any](find func(uint64) (T, error), handle H, body func(T) error) C.lccl_status {
	return export(func() error {
		value, err := find(uint64(handle))
		if err != nil {
			return err
		}
		return body(value)
	})
}

// exportText is export for a function whose result is a string, which the caller frees. Errors call out by name.
func exportText[T string | []byte](out **C.char, name string, body func() (T, error)) C.lccl_status {
	return export(func() error {
		if out == nil {
			return null(name)
		}
		*out = nil
		text, err := body()
		if err == nil {
			*out = C.CString(string(text))
		}
		return err
	})
}

func rescue(status *C.lccl_status) {
	if p := recover(); p != nil {
		*status = fail(bug.Error(p))
	}
}

func fail(err error) C.lccl_status {
	status := statusOf(err)
	if status == C.LCCL_PENDING {
		return status
	}
	rank := -1
	if fault, ok := errors.AsType[*backends.Fault](err); ok && len(fault.Ranks) > 0 {
		rank = fault.Ranks[0]
	}
	message := messageOf(err)
	text := (*C.char)(unsafe.Pointer(unsafe.StringData(message)))
	return C.bridge_fail(status, text, C.size_t(len(message)), C.int(rank))
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, format, args...)
}

func null(what string) error { return invalidf("%s is null", what) }

// checkStruct checks a struct from the caller, which starts with its size. A
// larger one is from a later lccl.h, and is fine if it leaves the additions zero.
// One that has grown may also have a size that was released, and then its later fields must not be read.
func checkStruct[T any](p *T, name string, released ...C.size_t) error {
	const maxSize = 4096
	if p == nil {
		return null(name)
	}
	size, known := uintptr(*(*C.size_t)(unsafe.Pointer(p))), unsafe.Sizeof(*p)
	if size == known || slices.Contains(released, C.size_t(size)) {
		return nil
	}
	if size < known || size > maxSize || size%unsafe.Alignof(*p) != 0 {
		return invalidf("the size field of %s is %d: set it to sizeof, which is %d", name, size, known)
	}
	for _, b := range unsafe.Slice((*byte)(unsafe.Pointer(p)), size)[known:] {
		if b != 0 {
			return backends.Faultf(backends.ErrUnsupported, nil, "%s uses fields that this version of lccl lacks", name)
		}
	}
	return nil
}

// maxArray bounds the length of an array that describes something.
const maxArray = 1 << 24

// array returns the caller's n elements at *p.
//
// An empty array's address may be anything, such as the 8 that Rust gives. Go ends
// the process if it finds that on a stack, so such a pointer is never loaded.
func array[T any](p **T, n C.size_t, name string) ([]T, error) {
	switch {
	case n == 0:
		return nil, nil
	case *p == nil:
		return nil, null(name)
	case n > maxArray:
		return nil, invalidf("%s has %d elements, more than %d", name, n, maxArray)
	}
	return unsafe.Slice(*p, n), nil
}

// ints returns a copy of the caller's n numbers at *p.
func ints[T C.int | C.int64_t](p **T, n C.size_t, name string) ([]int, error) {
	numbers, err := array(p, n, name)
	var copied []int
	for _, number := range numbers {
		copied = append(copied, int(number))
	}
	return copied, err
}

// texts returns a copy of the caller's n strings at first. Errors call them all name, and one of them element.
func texts(first **C.char, n C.size_t, name, element string) ([]string, error) {
	pointers, err := array(&first, n, name)
	copied := make([]string, len(pointers))
	for i, text := range pointers {
		if text == nil {
			return nil, null(element)
		}
		copied[i] = C.GoString(text)
	}
	return copied, err
}

// forever is more than a century, and can still be added to a time.
const forever = time.Duration(math.MaxInt64 / 2)

func milliseconds(ms C.int64_t) time.Duration {
	limit := C.int64_t(forever / time.Millisecond)
	return time.Duration(min(max(ms, -limit), limit)) * time.Millisecond
}

// waitLimit converts a timeout that may be LCCL_FOREVER.
func waitLimit(ms C.int64_t) (time.Duration, error) {
	switch {
	case ms == C.LCCL_FOREVER:
		return forever, nil
	case ms < 0:
		return 0, invalidf("the timeout is negative: %d ms", ms)
	}
	return milliseconds(ms), nil
}

// clamped keeps a number that is too large from turning negative.
func clamped(n C.size_t) int { return int(min(n, math.MaxInt)) }

// address reads a pointer that Go must not see as one: a stream's handle may be 1.
func address(p *unsafe.Pointer) uintptr { return *(*uintptr)(unsafe.Pointer(p)) }
