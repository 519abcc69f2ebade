package tcp

import (
	"crypto/tls"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
)

// A Link is an ordered stream of bytes to and from one rank. Calls never block.
// Until it is connected, and after it has broken, they move nothing: a failure
// reaches the node's Handler, and a departure shows as Ended. One goroutine at a
// time reads and writes.
type Link struct {
	node    *Node
	peer    int
	purpose Purpose

	socket   atomic.Pointer[socket]
	opened   chan struct{} // closed when socket is set
	ending   atomic.Bool
	ended    atomic.Bool
	draining atomic.Bool // a RequestDrain is under way
	// awaits has the poll events for which calls have come back empty.
	awaits atomic.Uint32

	// With TLS, a write is encrypted at once, but counts only when the socket has taken all of it.
	encrypted *tls.Conn
	carrier   carrier
	sealed    int
}

// Peer returns the rank at the other end.
func (l *Link) Peer() int { return l.peer }

// Number returns what the link's purpose was [Purpose.Numbered] with.
func (l *Link) Number() int { return l.purpose.number() }

// Descriptor returns the link's socket, for asking the kernel about it, if it is connected.
func (l *Link) Descriptor() (fd int, connected bool) {
	if s := l.socket.Load(); s != nil {
		return s.fd, true
	}
	return 0, false
}

// Ended reports whether the peer has left, and all that it wrote has been read.
func (l *Link) Ended() bool { return l.ended.Load() }

// open takes conn's socket away from Go's poller, whose thread would wake for every packet.
func (l *Link) open(conn *session.Conn) {
	n := l.node
	conn.AllowSlowReader()
	sock, err := detach(conn.Socket)
	_ = conn.Close()
	if err != nil {
		n.handler.Failed(backends.Faultf(backends.ErrSystem, []int{n.Rank},
			"rank %d cannot keep its connection to rank %d: %v", n.Rank, l.peer, err))
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.socket.Load() != nil || n.ctx.Err() != nil {
		sock.close()
		return
	}
	l.carrier.socket = sock
	l.encrypted = conn.EncryptOver(&l.carrier)
	l.socket.Store(sock)
	close(l.opened)
	n.handler.Changed(l.purpose.base())
}

// end is called when nothing more can come from the peer.
func (l *Link) end(cause error) {
	n := l.node
	if l.ending.Swap(true) {
		return
	}
	n.spawn(func() {
		if !n.handler.AwaitVerdict() {
			return
		}
		if _, failedCall := errors.AsType[*session.Unreachable](cause); failedCall && l.socket.Load() != nil {
			l.ending.Store(false) // our knock came too late, but the peer's own call did not
			n.handler.Changed(l.purpose.base())
			return
		}
		if fault := n.handler.Explain(l.peer, cause); fault != nil {
			n.handler.Failed(fault)
		}
		l.ended.Store(true)
		n.handler.Changed(l.purpose.base())
	})
}

// Write sends a prefix of header followed by payload, and returns its length.
// After a 0, it must be called again with the same bytes.
func (l *Link) Write(header, payload []byte) (n int, err error) {
	s := l.socket.Load()
	if s == nil {
		return 0, nil
	}
	if l.encrypted != nil {
		n, err = l.writeEncrypted(header, payload)
	} else {
		n, err = s.write(header, payload)
	}
	switch {
	case errors.Is(err, errWouldBlock):
		l.awaits.Or(unix.POLLOUT)
	case err != nil && l.purpose.base() == Collectives: // messages are always being read too, and may have some left
		l.end(err)
	}
	return n, nil
}

// sealedPerWrite bounds what waits, encrypted, for room in the socket.
const sealedPerWrite = 64 << 10

func (l *Link) writeEncrypted(header, payload []byte) (n int, err error) {
	if l.sealed == 0 {
		for _, plain := range [...][]byte{header, payload[:min(len(payload), sealedPerWrite)]} {
			if n, err = l.encrypted.Write(plain); err != nil {
				return 0, err
			}
			l.sealed += n
		}
	}
	if err := l.carrier.flush(); err != nil {
		return 0, err
	}
	n, l.sealed = l.sealed, 0
	return n, nil
}

// Read fills a prefix of dst, and returns its length.
func (l *Link) Read(dst []byte) (n int, err error) {
	s := l.socket.Load()
	if s == nil {
		return 0, nil
	}
	if l.encrypted != nil {
		n, err = l.encrypted.Read(dst)
	} else {
		n, err = s.read(dst)
	}
	switch {
	case n > 0:
	case errors.Is(err, errWouldBlock):
		l.awaits.Or(unix.POLLIN)
	case err != nil:
		l.end(err)
	}
	return n, nil
}

// finishWriting lets the peer read to the end of the stream.
func (l *Link) finishWriting() {
	if s := l.socket.Load(); s != nil {
		_ = unix.Shutdown(s.fd, unix.SHUT_WR) // fails only if the peer has gone
	}
}

func (l *Link) close(deadline time.Time) {
	if s := l.socket.Swap(nil); s != nil {
		s.linger(deadline)
		s.close()
	}
}
