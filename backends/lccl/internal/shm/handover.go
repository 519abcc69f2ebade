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
func address(secret auth.Secret, leader int) *net.UnixAddr {
	return secret.LocalAddress("segment", leader)
}

// A Provider is where the other ranks of a host ask its first for the segment. A
// rank opens one before it knows whether it will be first, so that a caller who
// finds none need not wonder whether it is early.
type Provider struct {
	name    string
	server  *auth.Server
	decided chan struct{} // closed when fd is set
	decide  sync.Once
	fd      int // of the file that is handed out, or -1
}

// NewProvider starts to listen as the clique's rank.
func NewProvider(secret auth.Secret, rank int) (*Provider, error) {
	at := address(secret, rank)
	d := &Provider{name: at.Name, decided: make(chan struct{})}
	server, err := auth.ListenLocally(secret, at, d.handOver)
	if err != nil {
		return nil, systemError("listening for the host's ranks", err)
	}
	// With no descriptor to answer on, the callers are better told that there is no provider.
	server.OnStarved(func(error) { server.Refuse() })
	d.server = server
	return d, nil
}

func (d *Provider) handOver(_ int, conn auth.Local) {
	defer conn.Close()
	if <-d.decided; d.fd >= 0 {
		// If this fails, the caller is told by the hang-up, and calls again.
		_, _, _ = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(d.fd), nil)
	}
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
	d.offer(-1)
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

// errHungUp is a hand-over that began but did not finish, as when the provider closed.
var errHungUp = errors.New("the hand-over of shared memory was cut short")

// Join attaches, as rank, to the segment that the clique's rank leader hosts.
func Join(ctx context.Context, secret auth.Secret, leader int, g Geometry, rank int) (*Member, error) {
	at := address(secret, leader)
	s := findSegment(at.Name)
	if s == nil {
		fd, err := fetch(ctx, secret, at, rank)
		if err != nil {
			return nil, err
		}
		if s, err = adoptSegment(at.Name, g, fd); err != nil {
			return nil, err
		}
	}
	return attach(s, rank)
}

func fetch(ctx context.Context, secret auth.Secret, at *net.UnixAddr, rank int) (fd int, err error) {
	err = poll.Until(ctx, func() (done bool, err error) {
		if fd, err = fetchOnce(ctx, secret, at, rank); errors.Is(err, errHungUp) {
			return false, nil
		}
		return true, err
	})
	return fd, err
}

func fetchOnce(ctx context.Context, secret auth.Secret, at *net.UnixAddr, rank int) (fd int, err error) {
	conn, err := auth.DialLocally(ctx, secret, at, rank)
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		return 0, systemError("calling the host's first rank", err)
	case err != nil && ctx.Err() != nil:
		return 0, err
	case err != nil:
		return 0, fmt.Errorf("%w: %w", ErrNoProvider, err)
	}
	defer conn.Close()
	// A descriptor that has come must not be lost, so the end of ctx counts only if it stops the read.
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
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

// attach takes over the caller's reference to s.
func attach(s *segment, rank int) (*Member, error) {
	if _, err := s.lock(unix.F_SETLK, rank); err != nil {
		s.release()
		return nil, systemError("locking shared memory (do two processes have the same rank?)", err)
	}
	m := &Member{segment: s, rank: rank, control: at[control](s.memory, 0)}
	for r := range s.Ranks {
		m.statuses = append(m.statuses, at[status](s.memory, s.statuses+r*line))
	}
	m.Bus = newBus(m, 0)
	s.residents.Or(1 << rank)
	m.statuses[rank].cores = allowedCores()
	m.statuses[rank].state.Store(joined)
	return m, nil
}

func allowedCores() (cores [2]uint64) {
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) == nil {
		for i, word := range set {
			cores[i%len(cores)] |= uint64(word)
		}
	}
	return cores
}
