package store

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"lccl/internal/descriptors"
	"lccl/internal/poll"
)

// A socket is a connection that is reported to the host, and that may be closed more than once.
type socket struct {
	*net.TCPConn
	close func() error
}

func newSocket(conn *net.TCPConn) *socket {
	descriptors.OpenedConn(conn)
	return &socket{conn, sync.OnceValue(func() error {
		descriptors.ClosingConn(conn)
		return conn.Close()
	})}
}

func (s *socket) Close() error { return s.close() }

// hangUp closes s when nothing is left to be done about an error.
func (s *socket) hangUp() { _ = s.close() }

// during runs talk, and interrupts it by closing s if ctx ends. After any failure s is closed.
func (s *socket) during(ctx context.Context, talk func() error) error {
	stop := context.AfterFunc(ctx, s.hangUp)
	err := talk()
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		s.hangUp()
	}
	return err
}

func dial(ctx context.Context, address string) (*socket, error) {
	dialer := net.Dialer{Timeout: 10 * time.Second}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return newSocket(conn.(*net.TCPConn)), nil
}

// isNetworkError reports whether err is a failure to reach a peer, as opposed to a peer's answer.
func isNetworkError(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.As(err, new(*net.OpError))
}

// retry repeats attempt while it fails in a transient way. If ctx ends first,
// the error is the last one that says why attempts failed.
func retry(ctx context.Context, transient func(error) bool, attempt func() error) error {
	var last error
	err := poll.Until(ctx, func() (bool, error) {
		err := attempt()
		if err == nil || !transient(err) && ctx.Err() == nil {
			return true, err
		}
		if last == nil || !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) {
			last = err
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil && last != nil {
		return last
	}
	return err
}

// readBytes reads size bytes. It allocates as they arrive, so that a peer gets no memory by naming a size.
func readBytes(r io.Reader, size uint32) ([]byte, error) {
	if size <= 64<<10 {
		data := make([]byte, size)
		_, err := io.ReadFull(r, data)
		return data, err
	}
	var data bytes.Buffer
	_, err := io.CopyN(&data, r, int64(size))
	return data.Bytes(), err
}

// A pool keeps a few connections for protocols that carry one call at a time.
type pool[C interface{ hangUp() }] struct {
	connect func(context.Context) (C, error)
	idle    chan C
}

func newPool[C interface{ hangUp() }](connect func(context.Context) (C, error)) pool[C] {
	return pool[C]{connect, make(chan C, 8)}
}

// with lends use a connection, which is kept only if use succeeds.
func (p pool[C]) with(ctx context.Context, use func(C) error) error {
	var conn C
	select {
	case conn = <-p.idle:
	default:
		var err error
		if conn, err = p.connect(ctx); err != nil {
			return err
		}
	}
	if err := use(conn); err != nil {
		conn.hangUp()
		return err
	}
	select {
	case p.idle <- conn:
	default:
		conn.hangUp()
	}
	return nil
}

// dropIdle hangs up the connections that are not in use.
func (p pool[C]) dropIdle() {
	for {
		select {
		case conn := <-p.idle:
			conn.hangUp()
		default:
			return
		}
	}
}

// close must not run beside with.
func (p pool[C]) close() error {
	p.dropIdle()
	return nil
}
