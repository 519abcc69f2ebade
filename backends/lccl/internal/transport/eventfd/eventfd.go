// Package eventfd lets one thread end another's wait for descriptors.
// One goroutine at a time waits on an [Event], and any may call its Signal.
package eventfd

import (
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/descriptors"
)

// An Event ends a wait.
type Event struct {
	// fds has the eventfd, and then the descriptors that are watched.
	fds []unix.PollFd
	fd  int
}

// New returns an Event, which must be closed.
func New() (*Event, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "creating an eventfd: %v", err)
	}
	descriptors.Opened(fd)
	return &Event{[]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, fd}, nil
}

// Watch has Wait also end when fd is ready for any of the poll events, until WatchNone.
func (e *Event) Watch(fd int, events int16) {
	e.fds = append(e.fds, unix.PollFd{Fd: int32(fd), Events: events})
}

// WatchNone undoes every Watch.
func (e *Event) WatchNone() { e.fds = e.fds[:1] }

// Wait reports whether, within d, a descriptor became ready or Signal was called.
func (e *Event) Wait(d time.Duration) bool {
	timeout := unix.NsecToTimespec(int64(d))
	n, _ := unix.Ppoll(e.fds, &timeout, nil) // an interrupted wait is a short one
	if e.fds[0].Revents != 0 {
		var count [8]byte
		_, _ = unix.Read(e.fd, count[:])
	}
	return n > 0
}

// Signal ends the current or the next Wait.
func (e *Event) Signal() {
	_, _ = unix.Write(e.fd, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // a full counter wakes too
}

// Close frees the Event. No other call may be running or follow.
func (e *Event) Close() {
	descriptors.Closing(e.fd)
	_ = unix.Close(e.fd)
}
