// Package poll waits for conditions that nothing announces.
package poll

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

const (
	shortestPause = 20 * time.Microsecond
	longestPause  = 50 * time.Millisecond
	// timerResolution is what Go's timers round up to in an idle process.
	timerResolution = time.Millisecond
	// Pausing for this share of the time waited so far lengthens a wait by no more than that share.
	pauseDivisor = 8
)

// Until calls ready at once, and then ever more rarely, until it reports true or
// fails. If ctx ends first, Until returns its cause.
func Until(ctx context.Context, ready func() (bool, error)) error {
	for start, napped := time.Now(), time.Duration(0); ; {
		if done, err := ready(); done || err != nil {
			return err
		}
		pause := min(max(max(time.Since(start), napped)/pauseDivisor, shortestPause), longestPause)
		if pause < timerResolution && ctx.Err() == nil {
			nap := unix.NsecToTimespec(int64(pause))
			_ = unix.Nanosleep(&nap, nil) // an interrupted pause is a short one
			napped += pause
			continue
		}
		if !Sleep(ctx, pause) {
			return context.Cause(ctx)
		}
	}
}

// Sleep reports whether d has passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
