package libfabric

import (
	"errors"
	"net/netip"
	"strings"
	"unsafe"
)

// ErrAgain says that the provider has no room for an operation until it has made progress.
var ErrAgain = errors.New("the provider's queue is full")

// A Library is what libfabric offers on this machine.
type Library struct {
	// Version is empty if the library did not load.
	Version string `json:"version"`
	// Devices are in libfabric's order of preference.
	Devices []Device `json:"devices"`
}

// A Device is one way in which a provider can give lccl an endpoint.
type Device struct {
	// Provider is such as "efa" or "verbs;ofi_rxm", and Domain is the provider's name for the device.
	Provider string `json:"provider"`
	Domain   string `json:"domain"`
	// IP is set if the provider has such addresses.
	IP netip.Addr `json:"-"`
	// Open returns an Endpoint for that many peers, which must be closed.
	Open func(peers int) (Endpoint, Traits, error) `json:"-"`
}

// OverSockets reports whether the provider sends through the kernel's sockets, and so pins no memory.
func (d Device) OverSockets() bool {
	core, _, _ := strings.Cut(d.Provider, ";")
	return core == "tcp" || core == "net"
}

// Traits describe an Endpoint.
type Traits struct {
	// Name is what another Endpoint needs to send to this one.
	Name []byte
	// MaxMessage is the size of the largest message.
	MaxMessage int
	// CanLend is set if Send may be given memory that is not a Buffer's. A provider that pins memory
	// remembers its pages by address, and does not see it when Go unmaps them, so it gets only Buffers.
	CanLend bool
}

// An Endpoint is a reliable datagram endpoint, with a domain and a completion queue of its own.
// Messages from one sender may complete in any order.
type Endpoint interface {
	// Insert returns the Address of the endpoint that has name.
	Insert(name []byte) (Address, error)
	// NewBuffers returns count Buffers of size bytes, which last until Close.
	NewBuffers(count, size int) ([]*Buffer, error)

	// Send posts a message of b's first size bytes, followed by lent. The provider has both until b completes.
	Send(to Address, b *Buffer, size int, lent []byte) error
	// Receive posts b for a message from anyone, with any tag. A message that matched nothing would stay in the provider for good.
	Receive(b *Buffer) error

	// Expose opens shared, which is whole pages of a shared mapping, to other endpoints until it is withdrawn, or Close.
	Expose(shared []byte) (Exposure, error)
	// Access posts a copy of size bytes from b to a place of peer's, or else from there to b.
	// A copy to the peer completes once the bytes can be read there.
	Access(toPeer bool, peer Address, at Place, b *Buffer, size int) error

	// Poll makes progress, and returns some completions, which are valid until the next call.
	Poll() ([]Completion, error)
	// PrepareToWait reports whether a thread may sleep until the next Poll, and returns
	// a descriptor that becomes readable when that is due, or -1 if the provider has none.
	PrepareToWait() (fd int, ok bool)

	// Stop makes the provider let go of all that is posted, which nothing else can do to a send.
	// The Buffers can still be read, and only Close may follow.
	Stop()
	// Close frees everything, the Buffers too.
	Close()
}

// An Address stands for another endpoint.
type Address uint64

// A Buffer is memory that meets every provider's demands, for one operation at a time.
type Buffer struct {
	Data []byte
	// Owner is the caller's, to find its own record by.
	Owner any

	// context is room for the provider, which also names the operation by it.
	context, descriptor unsafe.Pointer
	lent                []byte // keeps it from the garbage collector
}

// A Completion gives a Buffer back.
type Completion struct {
	Buffer *Buffer
	// Size is that of a message that was received.
	Size int
	Err  error
}

// A Place is where some memory is to other endpoints. Whoever knows it can read and write there.
type Place struct{ Address, Key uint64 }

// An Exposure is memory that other endpoints can access.
type Exposure struct {
	Place
	// Withdraw ends it. No access to it may be under way, unless the Endpoint has been stopped.
	Withdraw func()
}
