package peermem

import (
	"time"

	"lccl/backends/internal/ptx"
)

// Tuning is the one table of the engine's settings, which are the same on all
// ranks. Sizes are in bytes, and multiples of [ptx.Vector]. No result depends on them.
type Tuning struct {
	// Staging bounds the slots in a rank's device memory.
	Staging int
	// MinPiece is the least that is worth a channel of its own.
	MinPiece int
	// OneStep is the largest all_reduce or broadcast that is sent whole to every rank.
	// A second step costs a handshake, and saves all but 2/ranks of the traffic.
	OneStep, OneStepOverPCIe int
	// Crowd is how many groups' kernels must fit on a device at once.
	Crowd int
	// Grace is how long a kernel's waits outlast the operation's timeout.
	Grace time.Duration
}

// DefaultTuning has not been measured on a GPU. With its board, the staging memory has 8 MiB.
var DefaultTuning = Tuning{
	Staging:         8<<20 - ptx.BoardSize,
	MinPiece:        4 << 10,
	OneStep:         256 << 10,
	OneStepOverPCIe: 32 << 10,
	Crowd:           4,
	Grace:           5 * time.Second,
}
