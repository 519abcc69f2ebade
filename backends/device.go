package backends

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
	"unsafe"
)

// DeviceMemory returns the buffer of count elements at an address in a GPU's memory.
// Such buffers can be joined and cut, but only the device can read them.
func DeviceMemory(address uintptr, count int, dtype DType) (Buffer, error) {
	switch width := dtype.Size(); {
	case width == 0:
		return Buffer{}, invalidf("unknown %v", dtype)
	case count < 0 || count > math.MaxInt/width:
		return Buffer{}, invalidf("a count of %d %v overflows", count, dtype)
	case count == 0:
		return Buffer{elements: elements{dtype, true}}, nil
	case address < firstAddress || address%uintptr(width) != 0:
		return Buffer{}, invalidf("%#x is not an address of %v on a GPU: it must be a multiple of %d", address, dtype, width)
	}
	// CUDA reserves device addresses in the host's address space, so this is never one of Go's.
	base := *(*unsafe.Pointer)(unsafe.Pointer(&address))
	return Buffer{base: base, size: count * dtype.Size(), elements: elements{dtype, true}}, nil
}

// Go ends the process if it finds a pointer below this.
const firstAddress = 4096

// OnDevice reports whether b comes from [DeviceMemory].
func (b Buffer) OnDevice() bool { return b.device }

// A Stream is a CUstream. Zero is the legacy default stream.
type Stream uintptr

// A Launch is what an operation on a GPU has besides.
type Launch struct {
	// Stream runs the operation, after what it already has.
	Stream Stream
	// Timeout bounds connecting, and each wait on the device. Zero means half an hour.
	Timeout time.Duration
	// Messages are those of a [Batch].
	Messages []Op

	// Deterministic asks for a reduction whose bits repeat from run to run, or else a refusal.
	Deterministic bool
	// Allocate, if set, is the source of scratch memory, in place of the driver. The memory is aligned to 256
	// bytes, and used on Stream alone. It is called, and the memory put to its last use, within the launch.
	Allocate func(size int) (address uintptr, err error)
	// Failing, if set, is called when the operation is going to fail, while its stream is still held. Any
	// goroutine may call it, until the communicator is closed. It must return soon, and not use the communicator.
	Failing func(cause error)
	// Captured, if set, is made true by the launch if Stream is being captured in a CUDA graph.
	Captured *bool
}

// ErrInReplay marks what [Launch.Failing] is told for each replay of a CUDA graph that fails.
var ErrInReplay = errors.New("in the replay of a CUDA graph")

// A DeviceBackend is a backend for GPU memory. Its communicators are [DeviceCommunicator]s.
//
// Each rests on a communicator of lccl's own engine for host memory, through which
// the ranks connect, compare their operations and learn of each other's failures.
type DeviceBackend interface {
	Collectives

	// Attach returns the communicator for a device of host's rank, without waiting for
	// any other. The two fail together, and host is to be closed last. Name is the same
	// on all ranks, and tells apart those that are attached to one host.
	Attach(host Communicator, name string, config Config) (DeviceCommunicator, error)
}

// A DeviceCommunicator is a Communicator for the memory of one GPU. It differs in these ways:
//
//   - Start returns a [DeviceExecution], or refuses with [ErrUnsupported] or
//     [ErrInvalid] what the backend cannot do, which harms nothing.
//   - The next collective may start once the last is launched. They run in
//     that order whatever their streams, and are advanced in that order.
//   - Messages between two ranks run one after another, unless in one [Batch], and match in
//     the order started. A pair whose tags differ is a mismatch. There is no [AnySource].
//   - Inputs may overlap outputs in any way.
//   - Ranks connect when they first need each other: two for a message, otherwise all.
//   - After a failure, the outputs of unfinished operations are overwritten, floats with NaNs. Their buffers are
//     in use until their streams have passed them, which may be later than they have failed.
type DeviceCommunicator interface {
	Communicator
	// String names the backend that the ranks have settled on, and says how it is set up.
	fmt.Stringer

	// Connect connects all ranks now.
	Connect(ctx context.Context) error
	// Connected reports whether all ranks are.
	Connected() bool

	// Split returns the communicator for child, which a split of the host communicator
	// has just made, or nil if child is. All ranks call it, when connected and idle.
	Split(ctx context.Context, child Communicator, color int) (DeviceCommunicator, error)
	// Shrunk returns the communicator for child, which a shrink of the host communicator
	// has made of members. It waits for no rank, and takes over what can be used again.
	Shrunk(child Communicator, members []int) (DeviceCommunicator, error)
}

// A DeviceExecution is an operation that a [DeviceCommunicator] has started.
type DeviceExecution interface {
	// Its Advance launches the operation if need be, then waits for the device.
	Execution

	// Launch works on putting the operation on its stream, for about patience. It has
	// to wait only while the ranks connect. An error ends the Execution.
	Launch(patience time.Duration) (launched bool, err error)
	// Elapsed returns how long the device took, once Advance has reported success.
	Elapsed() time.Duration
}
