package spin

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"lccl/internal/clock"
)

const (
	// spins covers a peer that is a cache miss or a short copy away: about 5 µs.
	spins = 200
	// yieldFor is several times the cost of sleeping and being woken.
	yieldFor = 300 * time.Microsecond
	// unattendedYieldFor covers a peer's turn in a large collective, and no more.
	unattendedYieldFor = 30 * time.Microsecond
)

// A Patience is what is left of a caller's time. It starts to run when it is
// first asked, so an operation that never waits never reads the clock.
type Patience struct {
	limit      time.Duration
	start      clock.Instant
	unattended bool
}

// For returns a Patience of d. It is unattended if the core is wanted for other work.
func For(d time.Duration, unattended bool) Patience {
	return Patience{limit: d, unattended: unattended}
}

// None reports whether the caller would not wait at all.
func (p *Patience) None() bool { return p.limit <= 0 }

// Left returns the time left at now, which may be negative.
func (p *Patience) Left(now clock.Instant) time.Duration {
	if p.start == 0 {
		p.start = now
	}
	return p.limit - now.Sub(p.start)
}

// A Manner is how to wait without sleeping.
type Manner struct {
	// Spin is set if polling is cheap and the peer probably has a core of its own.
	Spin bool
	// Goroutines is set if the peer may be a goroutine that needs our processor.
	Goroutines bool
}

// Spins returns how many times it is worth looking, with only [Relax] in between.
func (m Manner) Spins() int {
	if m.Spin {
		return spins
	}
	return 0
}

// Poll spins, then yields, until ready. It returns false when the caller should sleep instead.
func (m Manner) Poll(p *Patience, ready func() bool) bool {
	if p.None() {
		return ready()
	}
	for range m.Spins() {
		if ready() {
			return true
		}
		Relax()
	}
	start, limit := clock.Now(), yieldFor
	if p.unattended {
		limit = unattendedYieldFor
	}
	for now := start; now.Sub(start) < limit && p.Left(now) > 0; now = clock.Now() {
		if ready() {
			return true
		}
		if m.Goroutines {
			runtime.Gosched()
		}
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	}
	return ready()
}

// Relax tells the core that this is a spin loop.
func Relax()
