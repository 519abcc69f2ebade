package lccl

import (
	"math/bits"

	"lccl/backends/lccl/internal/p2p"
	"lccl/backends/lccl/internal/shm"
)

// tuning is the one table of sizes at which the engine changes its ways. They
// are in bytes, and multiples of the largest element. No result depends on them.
// BenchmarkTuning times each against other values.
type tuning struct {
	// oneStep is the most that a rank reads, over all peers, in a one-step all-reduce.
	oneStep int
	// minChunk and maxChunk bound what a rank hands to one peer in one round.
	// Between them, a message is cut into about `depth` chunks, so that copying
	// in overlaps with copying out.
	minChunk, maxChunk, depth int
	// twoStepChunk is less than maxChunk, since those chunks must stay in a core's own cache for three turns.
	twoStepChunk int
	// broadcastChunk is more, since a reader is faster once a chunk has left the root's own cache.
	broadcastChunk int
	// minBroadcast is more than minChunk, since a root that has only one chunk need not wait for its readers.
	minBroadcast int
	// homeward is the least chunk for which an operation spends idle rounds so that the next has its slots.
	homeward int
	// slot bounds what a rank publishes in one round, for all its peers.
	slot int
	// direct is the least part that is read in place, if it is in symmetric memory.
	direct int
	// directChunk is how much of such a part is read in one round.
	directChunk int
	// directWeave is how much of such a chunk is copied between steps of a reduction. It is a multiple of 64.
	directWeave int
	// uncached is the least output that is written past the cache.
	uncached int
	// helped is the least size for which a rank asks idleCores how many helpers it may have.
	helped    int
	idleCores func(*communicator) int
	// team is the most ranks that watch each other's flags.
	team int

	// rings and credit bound a rank's memory for messages, over all its peers.
	rings, credit int
	// eager is the largest message that is sent before its receive starts.
	eager int
	// frame is the most of one message that goes out before others get a turn.
	frame int

	// access is the most of a put or get that travels in one frame.
	access int

	// cargo is the most that a host's leader receives in an operation that takes log2(hosts) steps.
	cargo int
	// segment bounds what a rank holds as a proxy while a large operation crosses hosts.
	segment int
	// fold is how much arrives from each other host before it is reduced.
	fold int
}

var defaultTuning = tuning{
	oneStep:        2 << 10,
	minChunk:       16 << 10,
	maxChunk:       128 << 10,
	depth:          4,
	twoStepChunk:   64 << 10,
	broadcastChunk: 256 << 10,
	minBroadcast:   64 << 10,
	homeward:       64 << 10,
	slot:           1 << 20,
	direct:         256 << 10,
	directChunk:    1 << 20,
	directWeave:    512,
	uncached:       8 << 20,
	helped:         4 << 20,
	idleCores:      (*communicator).idleCores,
	team:           8,
	rings:          4 << 20,
	credit:         4 << 20,
	eager:          64 << 10,
	frame:          1 << 20,
	access:         128 << 10,
	cargo:          64 << 10,
	segment:        2 << 20,
	fold:           512 << 10,
}

// largestElement is the size of a complex128.
const largestElement = 16

// cell returns the largest chunk on a host of n ranks.
func (t *tuning) cell(n int) int {
	return max(min(t.maxChunk, floorPowerOfTwo(t.slot/n)), largestElement)
}

// chunk returns the size of the pieces in which size bytes travel. It is never more than most.
func (t *tuning) chunk(size, least, most int) int {
	if size <= min(least, most) {
		return size
	}
	return min(max(floorPowerOfTwo(size/t.depth), least), most)
}

// slice returns how much of each owner's share is in a segment, if a rank is the proxy of at most wards.
func (t *tuning) slice(wards int) int {
	// With very many, a segment grows to twice its size before the slices get too small for a network.
	return max(floorPowerOfTwo(t.segment/wards), min(t.minChunk, floorPowerOfTwo(2*t.segment/wards)), largestElement)
}

func (t *tuning) geometry(n int) shm.Geometry {
	return shm.Geometry{
		Ranks: n, SlotSize: n * t.cell(n), RingSize: max(floorPowerOfTwo(t.rings/max(n, 8)), 64), Team: t.team,
	}
}

func (t *tuning) limits(n int) p2p.Limits {
	return p2p.Limits{Eager: t.eager, Credit: t.credit / max(n, 4), Frame: t.frame}
}

func floorPowerOfTwo(n int) int { return 1 << bits.Len(uint(n)) >> 1 }

func ceilDiv(a, b int) int {
	if a <= b { // the usual case for a small message, spared a division
		return min(a, 1)
	}
	return (a-1)/b + 1
}
