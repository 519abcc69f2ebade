package libfabric

/*
#include <sys/mman.h>
#include "calls.h"
*/
import "C"

import (
	"fmt"
	"math"
	"unsafe"

	"lccl/internal/entropy"
)

// Expose gives the provider a second mapping of the pages, made and ended by the C library, which it watches.
// It would not see Go end the first, and its cache would then take a later mapping at that address for the same pages.
func (e *endpoint) Expose(shared []byte) (Exposure, error) {
	memory, err := C.lf_map_again(unsafe.Pointer(&shared[0]), C.size_t(len(shared)))
	r, err := e.adopt(memory, len(shared), err)
	if err != nil {
		return Exposure{}, err
	}
	// The top bit keeps it apart from the keys of Buffers. A provider that chooses keys itself ignores it.
	unusedBits := 64 - 8*min(e.info.domain_attr.mr_key_size, 8)
	key := (entropy.Uint64() | 1<<63) >> unusedBits
	x := Exposure{Withdraw: func() {
		closeObject(&r.registration)
		r.unmap()
		delete(e.regions, r)
	}}
	if err = e.register(r, C.FI_REMOTE_READ|C.FI_REMOTE_WRITE, key); err == nil && r.registration.key == math.MaxUint64 {
		err = fmt.Errorf("fi_mr_key: %w", Error(C.FI_EINVAL))
	}
	if err != nil {
		x.Withdraw()
		return Exposure{}, err
	}
	if x.Key = uint64(r.registration.key); e.info.domain_attr.mr_mode&C.FI_MR_VIRT_ADDR != 0 {
		x.Address = uint64(uintptr(memory))
	}
	return x, nil
}

func (e *endpoint) Access(toPeer bool, peer Address, at Place, b *Buffer, size int) error {
	return check(C.lf_access(e.objects.ep, C.bool(toPeer), C.uint64_t(peer), C.uint64_t(at.Address), C.uint64_t(at.Key),
		unsafe.Pointer(&b.Data[0]), C.size_t(size), b.descriptor, b.context))
}
