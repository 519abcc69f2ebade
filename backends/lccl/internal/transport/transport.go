// Package transport is the contract between the algorithms that cross hosts and what
// moves their bytes. An algorithm posts buffers, and knows nothing of sockets.
//
// Package tcp is the real transport, and sim one for tests. Package transporttest has
// the suite that each passes. One goroutine at a time uses an [Endpoint].
package transport

import (
	"fmt"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
)

// An Endpoint moves a rank's collectives to and from other ranks.
//
// What is sent to one peer is one stream of bytes, which arrives in order and once. The
// ranks have agreed on the operation, so both ends know what comes next, though they need
// not cut it alike. A peer's stream never waits for another's, nor one direction for the other.
type Endpoint interface {
	// Send and Recv only post a buffer, which may be strided or empty. The Endpoint owns it
	// until Progress has reported that it is done. Recv counts it in t, unless that is nil.
	Send(peer int, data backends.Buffer)
	Recv(peer int, into backends.Buffer, t *Transfer)

	// Progress moves bytes, on the caller's thread, until t is done or p runs out. With a nil t it
	// waits for all that is posted. A send that is done need not have been received.
	//
	// An error is final. It is a [*LeftError] if a peer that is awaited has left
	// in good order, and all that it sent has been read.
	Progress(t *Transfer, p *spin.Patience) (done bool, err error)

	// Awaited returns the peers that have buffers posted, ascending.
	Awaited() []int
	// Laggard returns a peer that the last Progress had to wait for, or -1.
	Laggard() int
}

// A Transfer is some receives that are waited for together. The zero Transfer is done.
type Transfer struct{ pending int }

// Add is for an Endpoint, which counts a receive in and then out. It does nothing if t is nil.
func (t *Transfer) Add(delta int) {
	if t != nil {
		t.pending += delta
	}
}

// Done reports whether all of t's receives have ended. A nil t is never done.
func (t *Transfer) Done() bool { return t != nil && t.pending == 0 }

// A LeftError says that a peer has left while an Endpoint still needed it.
type LeftError struct{ Peer int }

func (e *LeftError) Error() string { return fmt.Sprintf("rank %d has left", e.Peer) }
