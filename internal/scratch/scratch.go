// Package scratch takes large amounts of memory in a way that can fail. When the
// kernel refuses memory to Go's own allocator, the runtime ends the whole process.
package scratch

import (
	"fmt"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"lccl/backends"
)

const (
	// small is the most bytes that come from Go's heap unchecked, as a system call would cost more than filling them.
	small = 256 << 10
	// heapStep is how much address space Go's heap takes at a time. It asks for twice that, to align it.
	heapStep = 64 << 20
)

// A Number is an element that holds no pointer, and so may live outside Go's heap.
type Number interface{ byte | int | int64 }

// Take returns n zeros, which must be given to [Release]. Its error is a [backends.ErrSystem].
func Take[T Number](n int) ([]T, error) {
	size := sizeOf[T](n)
	if size <= small {
		return make([]T, n), nil
	}
	memory, err := mapMemory(size)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*T)(memory), n), nil
}

// Release frees what [Take] returned. The slice may have been shortened at its end, and may be nil.
func Release[T Number](s []T) {
	if size := sizeOf[T](cap(s)); size > small {
		_ = unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(s)), uintptr(size)) // it fails only for a bad address
	}
}

// Make is the built-in make, for a result that the garbage collector is to own. It first makes sure
// that the kernel has room, which another thread could still use up, so prefer [Take].
func Make[T Number](n int) ([]T, error) {
	if size := sizeOf[T](n); size > small {
		trial, err := Take[byte](min(size, math.MaxInt-2*heapStep) + 2*heapStep)
		if err != nil {
			return nil, err
		}
		Release(trial)
	}
	return make([]T, n), nil
}

// sizeOf returns the bytes in n elements, or the largest int if that overflows.
func sizeOf[T Number](n int) int {
	width := int(unsafe.Sizeof(*new(T)))
	if n > math.MaxInt/width {
		return math.MaxInt
	}
	return n * width
}

func mapMemory(size int) (unsafe.Pointer, error) {
	memory, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "cannot get %d MiB of scratch memory: %v%s", (size-1)>>20+1, err, limits())
	}
	return memory, nil
}

// limits names those of the process's limits on memory that are set.
func limits() (text string) {
	for _, l := range []struct {
		resource int
		name     string
	}{{unix.RLIMIT_AS, "address space (ulimit -v)"}, {unix.RLIMIT_DATA, "data (ulimit -d)"}} {
		var limit unix.Rlimit
		if unix.Getrlimit(l.resource, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
			text += fmt.Sprintf("; the limit on this process's %s is %d MiB", l.name, limit.Cur>>20)
		}
	}
	return text
}
