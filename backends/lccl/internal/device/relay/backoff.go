package relay

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"lccl/internal/clock"
)

// A backoff paces one wait for the device, which announces nothing. A stream may be
// seconds behind the host, yet a GPU stands idle for as long as the proxy oversleeps:
// so pauses stay far shorter than those of package poll.
type backoff struct{ start clock.Instant }

// next returns how long to pause now, which at first is not at all.
func (b *backoff) next() time.Duration {
	now := clock.Now()
	if b.start == 0 {
		b.start = now
	}
	if waited := now.Sub(b.start); waited > eagerFor {
		return min(waited/pauseDivisor, longestPause)
	}
	return 0
}

func (b *backoff) pause() {
	d := b.next()
	if d == 0 {
		runtime.Gosched()
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
		return
	}
	nap := unix.NsecToTimespec(int64(d)) // Go's timers would round it up to a millisecond
	_ = unix.Nanosleep(&nap, nil)        // an interrupted pause is a short one
}
