package ptx

import (
	"time"

	"lccl/backends"
	"lccl/internal/cuda"
)

// The limits of the collective kernel, whose protocol is in cuda/collective.cuh.
const (
	MaxRanks = 8
	// MaxChannels bounds its grid.
	MaxChannels = 32
	// BoardSize is how many bytes at the start of a rank's staging memory must
	// at first be zeros. Two slots for each channel and rank follow them.
	BoardSize = 64 << 10
)

// A Pattern says what becomes of the bytes that a rank is sent.
type Pattern uint8

// The patterns.
const (
	// Move copies them to Receives.
	Move Pattern = iota + 1
	// Combine reduces them into Combined.
	Combine
	// CombineAndShare reduces as many as Combined has, and moves the result to every rank's Receives.
	CombineAndShare
)

// A Span is a run of device memory.
type Span struct {
	Pointer cuda.Pointer
	Size    int
}

// A Fingerprint is what the ranks compare. The rest of a [Collective] must follow from it.
type Fingerprint struct{ Seq, Call, Count, Shape uint64 }

// A Place is in a window that all ranks have mapped, and know by the same number. Window 0 is none.
type Place struct {
	Window uint64
	Offset int
}

// A Collective is one rank's share of an exchange. A rank's collectives run one after another.
type Collective struct {
	Fingerprint Fingerprint
	// Factor is this rank's, for PremulSum.
	Factor float64
	// Timeout bounds each wait for a rank.
	Timeout time.Duration
	// Stop is also where the kernel reports a failure, for [ReadStop].
	Stop cuda.Pointer
	// Release applies once it has reported one.
	Release cuda.Pointer
	// SlotSize never changes. A channel takes a Piece of each span at a time, until it is past the
	// Longest that any rank has. Piece is at most SlotSize, and both are multiples of [Vector].
	SlotSize, Piece, Longest int
	Rank, Ranks              int32
	// A reduction takes what is sent by Sources ranks, from FirstSource on.
	FirstSource, Sources int32
	Pattern              Pattern
	DType                backends.DType
	Op                   backends.ReduceOp
	// Captured only marks the report of a failure.
	Captured bool
	Combined Span
	// Staging has each rank's staging memory, Sends what goes to it, and Receives what comes from it.
	Staging         [MaxRanks]cuda.Pointer
	Sends, Receives [MaxRanks]Span

	// If all ranks have the same Place in a window, they stage nothing, whatever the Pattern. Each
	// reduces its Share, whose Pointer is an offset from each of Windows, and stores it in all of them.
	Place   Place
	Share   Span
	Windows [MaxRanks]cuda.Pointer // multiples of [Vector]
}

// Collective launches c, which it may change, on as many channels as every other rank does.
func (k *Kernels) Collective(s cuda.Stream, channels int, c *Collective) error {
	c.DType = partsOf(c.DType)
	return cuda.Launch(s, k.collective, channels, k.threads, c)
}

// An Outcome is why collectives have stopped, or 0.
type Outcome uint8

// The outcomes. The host stores Aborted; the kernel finds out the others.
const (
	Aborted Outcome = iota + 1
	TimedOut
	Mismatched
)

// A Report is the value of a collective's Stop, taken apart.
type Report struct {
	Outcome Outcome
	// Peer is the rank with which it happened, in the collective that has the number Seq.
	Peer     int
	Seq      uint64
	Captured bool
}

// ReadStop takes a Stop's value apart. Latest is the number of the last collective that was launched.
func ReadStop(stop uint32, latest uint64) Report {
	const seqMask = 1<<24 - 1
	return Report{
		Outcome: Outcome(stop & 7), Captured: stop&8 != 0, Peer: int(stop >> 4 & 0xf), Seq: latest - (latest-uint64(stop>>8))&seqMask,
	}
}
