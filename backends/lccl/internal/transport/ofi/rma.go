package ofi

import (
	"context"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/ofi/libfabric"
	"lccl/internal/clock"
)

// An Exposure is memory of this rank's that the others can read and write, without its help if the device can do that.
type Exposure struct {
	node     *Node
	exposure libfabric.Exposure
}

// Expose opens shared, which is whole pages of a shared mapping, until it is withdrawn or the Node is closed.
func (n *Node) Expose(shared []byte) (*Exposure, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stopped {
		return nil, backends.Faultf(backends.ErrSystem, nil, "its libfabric endpoint has been closed")
	}
	x, err := n.provider.Expose(shared)
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "libfabric's provider %s failed: %v", n.Contact.Provider, err)
	}
	return &Exposure{n, x}, nil
}

// Place returns the start of the memory, for a peer that is about to access it. The key must be kept from strangers.
func (x *Exposure) Place() (address, key uint64) {
	n := x.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.stopped { // some providers serve an access only when they are called, and report nothing of it
		n.stirred = true
		n.attended.Store(false)
		n.alarm.ring()
	}
	return x.exposure.Address, x.exposure.Key
}

// Withdraw returns when the provider no longer touches the memory. If a peer may be accessing
// it, that takes stopping the Node, so the group must have failed. It may follow the Node's Close.
func (x *Exposure) Withdraw(inUse bool) {
	n := x.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.provider == nil {
		return
	}
	if inUse {
		n.stop(nil)
	}
	x.exposure.Withdraw()
}

const (
	// accessDepth is how many chunks of an access are under way at once.
	accessDepth = 4
	// largestElement divides the size of every chunk but the last.
	largestElement = 16
	// retryAfter is the pause before a chunk that has failed is posted again.
	retryAfter = 50 * time.Millisecond
)

// An access is a Copy that is under way. The Node's lock guards it.
type access struct {
	peer    int
	changed chan struct{}
	// chunks are oldest first. They are nil once the access has been given up. Each has its place in the access as offset and end.
	chunks  []*buffer
	retryAt clock.Instant
}

// Copy moves size bytes to an address in an Exposure of peer's, or else from it, and reports whether they have arrived.
// It calls each with every chunk, to fill or take it. It fails only once ctx has ended: an error reaches the Handler.
func (n *Node) Copy(ctx context.Context, toPeer bool, peer int, address, key uint64, size int, each func(chunk []byte, offset int)) bool {
	at := libfabric.Place{Address: address, Key: key}
	a, most := &access{peer: peer, changed: make(chan struct{}, 1)}, n.Payload&^(largestElement-1)
	n.mu.Lock()
	defer n.mu.Unlock()
	defer a.giveUp()
	for taken, ended := 0, 0; ended < size; {
		due := slices.IndexFunc(a.chunks, func(b *buffer) bool { return b.due })
		switch usable := !n.stopped && !n.broken[peer]; {
		case ctx.Err() != nil:
			return false
		case usable && len(a.chunks) > 0 && !a.chunks[0].posted && due != 0:
			b := a.chunks[0]
			if a.chunks = slices.Delete(a.chunks, 0, 1); !toPeer {
				n.unlocked(func() { each(b.Data[:b.end-b.offset], ended) })
			}
			ended = int(b.end)
			b.free()
		case usable && due >= 0 && clock.Now() >= a.retryAt && n.postChunk(toPeer, peer, at, a.chunks[due]):
		case usable && due < 0 && taken < size && len(a.chunks) < accessDepth:
			b, err := n.takeBuffer(most)
			if err != nil {
				n.stop(err)
				continue
			}
			length := min(most, size-taken)
			if toPeer {
				n.unlocked(func() { each(b.Data[:length], taken) })
			}
			b.access, b.message = a, message{offset: uint64(taken), end: uint64(taken + length), due: true}
			a.chunks, taken = append(a.chunks, b), taken+length
		case !n.attend():
			n.unlocked(func() {
				n.Sleep(retryAfter, func(d time.Duration) {
					select {
					case <-a.changed:
					case <-ctx.Done():
					case <-time.After(d):
					}
				})
			})
		}
	}
	return true
}

func (n *Node) postChunk(toPeer bool, peer int, start libfabric.Place, b *buffer) bool {
	start.Address += b.offset
	b.posted = n.took(peer, n.provider.Access(toPeer, n.addresses[peer], start, b.Buffer, int(b.end-b.offset)))
	b.due = !b.posted
	return b.posted
}

// giveUp frees the chunks that the provider does not have. The others follow when they complete.
func (a *access) giveUp() {
	for _, b := range a.chunks {
		if !b.posted {
			b.free()
		}
	}
	a.chunks = nil
}
