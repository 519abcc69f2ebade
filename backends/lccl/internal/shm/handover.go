package shm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/auth"
	"lccl/internal/descriptors"
	"lccl/internal/poll"
)

// ErrNoProvider means that a host's first rank is not listening: it has not begun
// to, or has died, or is on another machine after all.
var ErrNoProvider = errors.New("no one offers shared memory")

// address is that of a host's provider. Leader is the clique's number for the host's rank 0.
func address(secret auth.Secret, leader int) string {
	return secret.LocalAddress("segment", leader).Name
}

// A Provider is where the other ranks of a host ask its first for the segment. A
// rank opens one before it knows whether it will be first, so that a caller who
// finds none need not wonder whether it is early.
type Provider struct {
	name    string
	server  *auth.Server
	decided chan struct{} // closed when fd is set, or never will be
	decide  sync.Once
	fd      int // of the file that is handed out, or -1
}

// NewProvider starts to listen as the clique's rank.
func NewProvider(secret auth.Secret, rank int) (*Provider, error) {
	d := &Provider{name: address(secret, rank), decided: make(chan struct{}), fd: -1}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: d.name})
	if err != nil {
		return nil, systemError("listening for the host's ranks", err)
	}
	d.server = auth.Open(listener, func(conn auth.Conn) func() {
		if _, err := auth.Accept(conn, secret, 0, MaxRanks, nil); err != nil {
			return nil
		}
		if <-d.decided; d.fd >= 0 {
			// If this fails, the caller is told by the hang-up, and calls again.
			_, _, _ = conn.(*net.UnixConn).WriteMsgUnix([]byte{0}, unix.UnixRights(d.fd), nil)
		}
		return nil
	})
	// With no descriptor to answer on, the callers are better told that there is no provider.
	d.server.OnStarved(func(error) {
		descriptors.ClosingConn(listener)
		_ = listener.Close()
	})
	return d, nil
}

// Host creates a segment as its rank 0, and hands it to every member that calls
// until the provider is closed, which must be before the Member is.
func (d *Provider) Host(g Geometry) (*Member, error) {
	m, err := create(d.name, g)
	if err == nil {
		d.offer(m.segment.fd)
	}
	return m, err
}

func (d *Provider) offer(fd int) {
	d.decide.Do(func() {
		d.fd = fd
		close(d.decided)
	})
}

// Close stops listening. It may be called again.
func (d *Provider) Close() {
	d.decide.Do(func() { close(d.decided) })
	d.server.Close()
}

// Solo returns the member of a segment that has no other.
func Solo(g Geometry) (*Member, error) { return create(rand.Text(), g) }

func create(name string, g Geometry) (*Member, error) {
	s, err := createSegment(name, g)
	if err != nil {
		return nil, err
	}
	return attach(s, 0)
}

// errHungUp is a hand-over that began but did not finish, as when either rank was paused.
var errHungUp = errors.New("the hand-over of shared memory was cut short")

// Join attaches, as rank, to the segment that the clique's rank leader hosts.
func Join(ctx context.Context, secret auth.Secret, leader int, g Geometry, rank int) (*Member, error) {
	name := address(secret, leader)
	s := findSegment(name)
	if s == nil {
		fd, err := fetch(ctx, secret, name, rank)
		if err != nil {
			return nil, err
		}
		if s, err = adoptSegment(name, g, fd); err != nil {
			return nil, err
		}
	}
	return attach(s, rank)
}

func fetch(ctx context.Context, secret auth.Secret, name string, rank int) (fd int, err error) {
	err = poll.Until(ctx, func() (done bool, err error) {
		if fd, err = fetchOnce(ctx, secret, name, rank); errors.Is(err, errHungUp) {
			return false, nil
		}
		return true, err
	})
	return fd, err
}

func fetchOnce(ctx context.Context, secret auth.Secret, name string, rank int) (fd int, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		return 0, systemError("calling the host's first rank", err)
	case errors.Is(err, unix.EAGAIN): // its backlog is full
		return 0, errHungUp
	case err != nil:
		return 0, fmt.Errorf("%w: %w", ErrNoProvider, err)
	}
	descriptors.OpenedConn(conn)
	defer auth.Close(conn)
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()

	if err := auth.Dial(conn, secret, auth.Greeting{From: rank}, nil); errors.Is(err, auth.ErrStranger) {
		return 0, fmt.Errorf("%w: %w", ErrNoProvider, err)
	} else if err != nil {
		return 0, errHungUp
	}
	rights := make([]byte, unix.CmsgLen(4)) // room for exactly one descriptor
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), rights)
	if err != nil {
		return 0, errHungUp
	}
	if messages, err := unix.ParseSocketControlMessage(rights[:n]); err == nil && len(messages) == 1 {
		if fds, err := unix.ParseUnixRights(&messages[0]); err == nil && len(fds) == 1 {
			descriptors.Opened(fds[0])
			return fds[0], nil
		}
	}
	// The kernel drops a descriptor that it has no room for.
	return 0, systemError("receiving shared memory", unix.EMFILE)
}
