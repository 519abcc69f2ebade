package cuda

// #include "driver.h"
import "C"

import "unsafe"

// A Module is compiled code in the current context. It lasts as long as the process.
type Module uintptr

// Load compiles PTX.
func Load(ptx string) (Module, error) {
	var m C.drv_handle
	image := append([]byte(ptx), 0)
	err := check("cuModuleLoadData", C.drv_cuModuleLoadData(&m, unsafe.Pointer(&image[0])))
	return Module(m), err
}

// A Kernel is a function of a module that takes one struct.
type Kernel uintptr

// Kernel finds a kernel and loads it, so that no later launch has to wait for the device.
func (m Module) Kernel(name string) (Kernel, error) {
	var k C.drv_handle
	text := append([]byte(name), 0)
	result := C.drv_cuModuleGetFunction(&k, C.drv_handle(m), (*C.char)(unsafe.Pointer(&text[0])))
	return Kernel(k), check("cuModuleGetFunction of "+name, result)
}

// Launch puts k on s. The argument is copied, has the layout of the kernel's, and holds no Go pointer.
func Launch[T any](s Stream, k Kernel, blocks, threads int, argument *T) error {
	return check("cuLaunchKernel", C.drv_launch(C.drv_handle(k), C.unsigned(blocks), C.unsigned(threads), C.drv_handle(s), unsafe.Pointer(argument)))
}
