package nvshmem

import (
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"lccl/internal/cuda"
)

// A stop is an engine's flag for its kernels, which do nothing once it is set. It is never cleared.
type stop struct {
	word    *atomic.Uint32
	pointer cuda.Pointer
	// released is the kernels' Release, at releaseOffset from the flag.
	released *atomic.Uint64
}

const releaseOffset = 8

// release keeps a kernel that has stopped on its stream until abort, so that the program hears of the failure first.
func (s stop) release() cuda.Pointer { return s.pointer.Add(releaseOffset) }

func (s stop) abort() {
	s.word.Store(aborted)
	s.released.Store(1)
}

// A wait that times out sets the flag to awaitedRank plus the rank, which may be [backends.AnySource].
const (
	awaitedRank = 2
	aborted     = math.MaxUint32
)

// Flags are never given back: aborted kernels may read theirs at any time,
// and freeing pinned memory would wait for all the device's work.
var stops struct {
	sync.Mutex
	unused cuda.Pinned
}

func newStop() (_ stop, err error) {
	const pageSize, size = 4096, 2 * releaseOffset
	stops.Lock()
	defer stops.Unlock()
	if len(stops.unused.Bytes) == 0 {
		if stops.unused, err = cuda.AllocPinned(pageSize); err != nil {
			return stop{}, err
		}
	}
	next := stops.unused
	stops.unused = next.Section(size, len(next.Bytes)-size)
	return stop{
		(*atomic.Uint32)(unsafe.Pointer(&next.Bytes[0])), next.Pointer, (*atomic.Uint64)(unsafe.Pointer(&next.Bytes[releaseOffset])),
	}, nil
}
