package cache

import (
	"math"

	"lccl/internal/clock"
)

const (
	// leastStreamed is the size from which streaming can repay the fence that it needs.
	leastStreamed = 16 << 10
	// window is how much is copied to let a way settle, and then again to time it.
	window = 512 << 10
	// A trial comes after a rest, which grows for as long as trials change nothing.
	shortestRest, longestRest = 4 << 20, 64 << 20
	// handicap is how much faster streaming must be for the writer, as it slows the reader.
	handicap = 2
)

// A Copier copies into memory that another core will read, and has read before.
//
// Between cores that share a cache, a plain copy is the fastest. Between others, each
// line has to be fetched back before it can be written, and [Stream] is several times
// faster. A virtual machine is not told which it has, and that changes as it runs, so
// a Copier now and then tries both ways, and keeps the better.
type Copier struct {
	streams bool
	// position counts bytes through a trial's four windows, and the rest after it.
	position, rest int
	// plain and streamed are the least that a byte has cost in this trial: an interruption can only add to that.
	plain, streamed float64
	// dear counts the bytes in a row that have cost more than they would have streamed.
	dear int
}

// Copy is copy, between slices of one length that do not overlap.
func (c *Copier) Copy(dst, src []byte) {
	if len(src) < leastStreamed || !canStream {
		copy(dst, src)
		return
	}
	stream, start := c.way(), clock.Now()
	if stream {
		Stream(dst, src)
	} else {
		copy(dst, src)
	}
	c.note(len(src), float64(clock.Now()-start))
}

// way reports whether to stream the next copy. The usual way is tried first.
func (c *Copier) way() bool { return c.streams != (c.position/(2*window) == 1) }

// note records what that copy cost.
func (c *Copier) note(size int, cost float64) {
	if c.position == 0 {
		c.plain, c.streamed = math.Inf(1), math.Inf(1)
	}
	phase := c.position / window
	if phase == 1 || phase == 3 {
		least := &c.plain
		if c.way() {
			least = &c.streamed
		}
		*least = min(*least, cost/float64(size))
	}
	if c.dear += size; c.streams || phase < 4 || cost < handicap*c.streamed*float64(size) {
		c.dear = 0
	}
	c.position += min(size, window) // so no window is skipped
	switch {
	case phase == 3 && c.position >= 4*window:
		streams := c.streamed*handicap < c.plain
		if c.rest = min(max(2*c.rest, shortestRest), longestRest); streams != c.streams {
			c.streams, c.rest = streams, shortestRest
		}
	case c.position >= 4*window+c.rest, c.dear >= window:
		c.position = 0
	}
}
