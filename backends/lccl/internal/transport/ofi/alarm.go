package ofi

import (
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/transport/eventfd"
)

// An alarm ends a goroutine's wait.
type alarm struct {
	event *eventfd.Event
	rung  chan struct{}
}

func newAlarm() (*alarm, error) {
	event, err := eventfd.New()
	return &alarm{event, make(chan struct{}, 1)}, err
}

// wait returns after d, or sooner if the alarm has rung or fd, which may be -1, is readable.
func (a *alarm) wait(fd int, d time.Duration) {
	// A goroutine that is always in a system call keeps Go's monitor thread waking every 20 µs, on the caller's core.
	if fd < 0 {
		await(a.rung, d)
		return
	}
	a.event.WatchNone()
	a.event.Watch(fd, unix.POLLIN)
	a.event.Wait(d)
}

func (a *alarm) ring() {
	notify(a.rung)
	a.event.Signal()
}

// notify leaves a token in c, unless it has one.
func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// await takes a token from c, unless none comes within d.
func await(c <-chan struct{}, d time.Duration) {
	select {
	case <-c:
	case <-time.After(d):
	}
}
