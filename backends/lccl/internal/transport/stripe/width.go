package stripe

import (
	"time"

	"lccl/internal/clock"
)

const (
	// growth is so large that its gain, if there is one, stands out from the noise.
	growth = 4
	// worthwhile is the gain in rate for which more stripes are kept.
	worthwhile = 1.2
	// fastEnough is about what one thread can feed, in bytes a second.
	fastEnough = 1.5e9
	// lookEvery bounds the system calls that are made for measuring.
	lookEvery = time.Millisecond
	// A sample lasts for at least this busy time, which the kernel counts in ticks, and this many round trips.
	leastSample      = 10 * time.Millisecond
	roundTripsSample = 3
	// longestRest is the most samples between two trials.
	longestRest = 1024
)

// A width finds how many stripes help. A flow that is capped looks just like a link that is full, so
// the only way to know is to try: measure the rate, use more stripes, measure again, and go back
// if that is no faster. After each failed trial it rests for longer, since a network may yet change.
//
// Rates are over the time for which data were on their way, so pauses between operations do not count.
type width struct {
	count, most int
	state       state
	// other is the count that is about to be tried, or else the one to go back to. Its rate was baseline.
	other    int
	baseline float64
	// rest is how many samples must pass before the next trial, and nextRest how many will if that fails.
	rest, nextRest int

	looked clock.Instant
	// start has the stripes' stats at the start of the sample, if it has started.
	start []Stats
	// queued is set if the sample has seen data waiting, here or in the network.
	queued bool
}

type state uint8

const (
	steady     state = iota
	connecting       // the stripes of a trial
	warming          // they are in TCP's slow start
	trying
)

func newWidth(most int) width { return width{count: 1, most: most, nextRest: 4, looked: clock.Now()} }

// review returns how many stripes the next frame may choose from.
func (w *width) review(stripe func(int) Conn) int {
	if w.count >= w.most && w.state == steady {
		return w.count
	}
	now := clock.Now()
	if now.Sub(w.looked) < lookEvery {
		return w.count
	}
	w.looked = now
	if w.state == connecting {
		w.awaitConnections(stripe)
	}
	if rate, ok := w.sample(stripe); ok {
		w.decide(rate)
		w.queued = false
	}
	return w.count
}

func (w *width) awaitConnections(stripe func(int) Conn) {
	connected := true
	for i := w.count; i < w.other; i++ {
		connected = stripe(i).Connected() && connected
	}
	if connected {
		w.count, w.other, w.state, w.start = w.other, w.count, warming, w.start[:0]
	}
}

// sample returns the rate in bytes a second, if a sample has just ended.
func (w *width) sample(stripe func(int) Conn) (rate float64, ended bool) {
	var (
		stats           [Most]Stats
		bytes           uint64
		busy, roundTrip time.Duration
	)
	for i := range w.count {
		s := stripe(i).Stats()
		stats[i], roundTrip = s, max(roundTrip, s.LeastRoundTrip)
		w.queued = w.queued || 2*s.RoundTrip > 3*s.LeastRoundTrip || stripe(i).Unsent() > 0
		if len(w.start) > 0 {
			bytes, busy = bytes+s.Acknowledged-w.start[i].Acknowledged, max(busy, s.Busy-w.start[i].Busy)
		}
	}
	length := max(leastSample, roundTripsSample*roundTrip)
	if w.state == trying {
		length *= 2
	}
	if ended = busy >= length; ended || len(w.start) == 0 {
		w.start = append(w.start[:0], stats[:w.count]...)
	}
	return float64(bytes) / busy.Seconds(), ended
}

func (w *width) decide(rate float64) {
	switch w.state {
	case steady:
		if w.rest > 0 {
			w.rest--
		} else if w.queued && rate < fastEnough {
			w.state, w.other, w.baseline = connecting, min(growth*w.count, w.most), rate
		}
	case connecting:
		w.baseline = rate
	case warming:
		w.state = trying
	case trying:
		if w.state = steady; rate < worthwhile*w.baseline {
			w.count, w.start = w.other, w.start[:0]
			w.rest, w.nextRest = w.nextRest, min(4*w.nextRest, longestRest)
		}
	}
}
