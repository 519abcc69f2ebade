package stripe

import (
	"slices"
	"time"

	"lccl/internal/clock"
)

const (
	// growth is so large that its gain, if there is one, stands out from the noise.
	growth = 8
	// worthwhile is the gain in rate for which more stripes are kept.
	worthwhile = 1.2
	// fastEnough is about what one thread can feed, in bytes a second.
	fastEnough = 1.5e9
	// sameMachine is a round trip too short for a real wire. Only the cores limit such a link, and stripes add to their work.
	sameMachine = 25 * time.Microsecond
	// far is a round trip at which the first stripes need no trial. A connection that has been idle for a fifth of a second
	// starts again from ten packets, and takes a round trip to double that. Trials compare the best rates, and so miss it.
	far = 5 * time.Millisecond
	// lookEvery bounds the system calls that are made for measuring.
	lookEvery = time.Millisecond
	// A sample lasts for at least this busy time for each stripe, since more are noisier, and this many round trips.
	leastSample      = 10 * time.Millisecond
	roundTripsSample = 2
	// trialSamples is how long new connections have to show a gain. They start slowly.
	trialSamples = 6
	// firstRest and longestRest bound the samples between two trials.
	firstRest, longestRest = 8, 4096
)

// A width finds how many stripes help. A flow that is capped looks just like a link that is full, so
// the only way to know is to try: measure the rate, use more stripes, measure again, and go back
// if that is no faster. After each failed trial it rests for longer, since a network may yet change.
//
// Rates are over the time for which data were on their way, so pauses between operations do not count.
// Slow start, delayed acknowledgements and a late receiver all lower a sample, so the best ones are compared.
type width struct {
	count, most int
	state       state
	// other is the count that is about to be tried, or else the one to go back to.
	other int
	// recent has the latest rates with the count that is kept, in a ring, and taken counts them.
	recent [4]float64
	taken  int
	// left is how many samples the rest or the trial has left, and nextRest how long the next rest is.
	left, nextRest int

	looked, started clock.Instant
	// start has the stripes' stats when the sample started, if it has.
	start []Stats
	// queued is set if the sample has seen data waiting for a real network, here or in its queues.
	queued bool
	// isFar is set if the least round trip is at least far.
	isFar bool
}

type state uint8

const (
	steady     state = iota
	connecting       // the stripes of a trial
	trying
)

func newWidth(most int) width {
	return width{count: 1, most: most, nextRest: firstRest, looked: clock.Now()}
}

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
	if rate, ok := w.sample(stripe); ok {
		w.decide(rate)
		w.queued = false
	}
	if w.isFar && w.count == 1 {
		w.state, w.other = connecting, min(growth, w.most)
	}
	if w.state == connecting {
		w.awaitConnections(stripe)
	}
	return w.count
}

func (w *width) awaitConnections(stripe func(int) Conn) {
	connected := true
	for i := w.count; i < w.other; i++ {
		connected = stripe(i).Connected() && connected
	}
	switch {
	case connected && w.isFar && w.count == 1:
		w.count, w.state, w.left, w.start = w.other, steady, len(w.recent), w.start[:0]
	case connected:
		w.count, w.other, w.state, w.left, w.start = w.other, w.count, trying, trialSamples, w.start[:0]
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
		w.queued = w.queued || s.LeastRoundTrip > sameMachine && (2*s.RoundTrip > 3*s.LeastRoundTrip || stripe(i).Unsent() > 0)
		if len(w.start) > 0 {
			bytes, busy = bytes+s.Acknowledged-w.start[i].Acknowledged, max(busy, s.Busy-w.start[i].Busy)
		}
	}
	w.isFar = roundTrip >= far
	busy = min(busy, w.looked.Sub(w.started))
	if ended = busy >= max(leastSample*time.Duration(w.count), roundTripsSample*roundTrip); ended || len(w.start) == 0 {
		w.start, w.started = append(w.start[:0], stats[:w.count]...), w.looked
	}
	return float64(bytes) / busy.Seconds(), ended
}

func (w *width) decide(rate float64) {
	w.left = max(w.left-1, 0)
	best := slices.Max(w.recent[:])
	switch {
	case w.state == trying && rate >= worthwhile*best:
		// The new stripes have yet to reach their own best, against which still more would be measured.
		w.state, w.left = steady, len(w.recent)
	case w.state == trying && w.left == 0:
		w.state, w.count, w.start = steady, w.other, w.start[:0]
		w.left, w.nextRest = w.nextRest, min(4*w.nextRest, longestRest)
		return
	case w.state == trying:
		return
	case w.state == steady && w.left == 0 && w.queued && max(rate, best) < fastEnough:
		w.state, w.other = connecting, min(growth*w.count, w.most)
	}
	w.recent[w.taken%len(w.recent)] = rate
	w.taken++
}
