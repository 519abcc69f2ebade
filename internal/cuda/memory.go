package cuda

// #include "driver.h"
import "C"

import "unsafe"

// A Pointer is an address that a device can use.
type Pointer uint64

// Add returns the address that is n bytes on.
func (p Pointer) Add(n int) Pointer { return p + Pointer(n) }

// Alloc returns size bytes of device memory, aligned to 256, that [Export] can share.
func Alloc(size int) (Pointer, error) {
	var p C.drv_pointer
	err := check("cuMemAlloc", C.drv_cuMemAlloc_v2(&p, C.size_t(size)))
	return Pointer(p), err
}

// Free gives back what [Alloc] returned. It may wait for all the device's work.
func Free(p Pointer) error { return check("cuMemFree", C.drv_cuMemFree_v2(C.drv_pointer(p))) }

// Block returns the start and size of the allocation that holds p.
func Block(p Pointer) (base Pointer, size int, err error) {
	var (
		start  C.drv_pointer
		length C.size_t
	)
	err = check("cuMemGetAddressRange", C.drv_cuMemGetAddressRange_v2(&start, &length, C.drv_pointer(p)))
	return Pointer(start), int(length), err
}

// Pinned is host memory that every device can use too.
type Pinned struct {
	Bytes   []byte
	Pointer Pointer
}

// AllocPinned returns size bytes of zeros, aligned to a page.
func AllocPinned(size int) (Pinned, error) {
	var (
		host   unsafe.Pointer
		device C.drv_pointer
	)
	const flags = C.DRV_MEMHOSTALLOC_PORTABLE | C.DRV_MEMHOSTALLOC_DEVICEMAP
	if err := check("cuMemHostAlloc", C.drv_cuMemHostAlloc(&host, C.size_t(size), flags)); err != nil {
		return Pinned{}, err
	}
	if err := check("cuMemHostGetDevicePointer", C.drv_cuMemHostGetDevicePointer_v2(&device, host, 0)); err != nil {
		C.drv_cuMemFreeHost(host)
		return Pinned{}, err
	}
	p := Pinned{Bytes: unsafe.Slice((*byte)(host), size), Pointer: Pointer(device)}
	clear(p.Bytes)
	return p, nil
}

// Section returns size bytes of p, from an offset on.
func (p Pinned) Section(offset, size int) Pinned {
	return Pinned{Bytes: p.Bytes[offset : offset+size : offset+size], Pointer: p.Pointer.Add(offset)}
}

// Free gives the memory back. It may wait for all the device's work.
func (p Pinned) Free() error {
	return check("cuMemFreeHost", C.drv_cuMemFreeHost(unsafe.Pointer(unsafe.SliceData(p.Bytes))))
}

// An IPCHandle lets another process of this host map an allocation.
type IPCHandle [64]byte

// Export returns the handle of the allocation that starts at base.
func Export(base Pointer) (h IPCHandle, err error) {
	err = check("cuIpcGetMemHandle", C.drv_cuIpcGetMemHandle((*C.drv_ipc_handle)(unsafe.Pointer(&h)), C.drv_pointer(base)))
	return h, err
}

// Import maps another process's allocation. [Unimport] must come before its owner frees it.
func Import(h IPCHandle) (Pointer, error) {
	var p C.drv_pointer
	result := C.drv_cuIpcOpenMemHandle_v2(&p, *(*C.drv_ipc_handle)(unsafe.Pointer(&h)), C.DRV_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
	return Pointer(p), check("cuIpcOpenMemHandle", result)
}

// Unimport undoes [Import].
func Unimport(p Pointer) error {
	return check("cuIpcCloseMemHandle", C.drv_cuIpcCloseMemHandle(C.drv_pointer(p)))
}
