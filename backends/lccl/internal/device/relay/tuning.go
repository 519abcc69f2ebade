package relay

import "time"

// tuning is the one table of the relay's settings, which are the same on all ranks.
// Sizes are in bytes. No result depends on them.
type tuning struct {
	// area is what one round takes to the host, and what it brings back. It is
	// large enough that copying it takes longer than the handshake around it.
	area int
	// minCell is the least of an area that one rank's part gets. Beyond area/minCell ranks, areas grow.
	minCell int
	// lastTicket comes before an engine's first.
	lastTicket uint64
	// grace is how long the proxy's waits outlast an operation's timeout, and the kernel's those.
	grace time.Duration
}

var defaultTuning = tuning{area: 1 << 20, minCell: 4 << 10, grace: 5 * time.Second}

const (
	// depth is how many rounds are under way: the device copies for one while the host works on another.
	depth = 2
	// ring is how many commands may be ordered and not yet done.
	ring = 8
	// maxLaunches bounds an operation's kernels: a launch waits if the driver has about a thousand queued.
	maxLaunches = 8
	// largestElement is the size of a complex128.
	largestElement = 16

	// The proxy polls without a pause for eagerFor, which covers one command. Then it
	// pauses for a share of the time waited so far, which lengthens a wait by no more.
	eagerFor     = 200 * time.Microsecond
	pauseDivisor = 32
	longestPause = time.Millisecond
	// hostPatience is long, since a failure wakes whoever waits for a collective on the host.
	hostPatience = time.Second
)

// cuts are the sizes of pieces, in an engine of some number of ranks. Both hold whole elements.
type cuts struct {
	// area is for a buffer that travels whole, and cell for one that has a part for each rank, or a message.
	area, cell int
}

func (t *tuning) cuts(ranks int) cuts {
	cell := max(t.area/ranks, t.minCell) &^ (largestElement - 1)
	return cuts{area: max(t.area, cell*ranks), cell: cell}
}
