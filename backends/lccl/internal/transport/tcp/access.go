package tcp

import (
	"context"
	"io"
	"time"

	"golang.org/x/sys/unix"
)

// A Conn is a connection whose calls block. One Read and one Write may run at once.
type Conn interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// Access connects to peer's [Handler.Serve]. Its error is for [Node.Explain].
func (n *Node) Access(ctx context.Context, peer int) (Conn, error) {
	s, err := n.call(ctx, peer, access)
	if err != nil {
		return nil, err
	}
	return s.patient(), nil
}

// SetDeadline implements [Conn].
func (s *session) SetDeadline(t time.Time) error { return s.conn.SetDeadline(t) }

// patient lets s outlast a reader that is slow or stopped, as a Link does.
func (s *session) patient() *session {
	if raw, err := s.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // both fail only on a closed socket, which its reader then reports
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 0)
		})
	}
	return s
}
