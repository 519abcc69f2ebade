package tcp

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/internal/descriptors"
)

var errWouldBlock error = syscall.EAGAIN

// readAhead lets one system call fetch a header and a small payload together.
const readAhead = 4 << 10

// A socket is one connection of a link, as a non-blocking descriptor.
type socket struct {
	fd     int
	remote netip.Addr
	// file is nil unless Go's poller knows the descriptor. That one's thread would wake for every packet.
	file *os.File
	// These are nil in clear text.
	sealer *sealer
	opener *opener
	// finished is set once the end of the stream has been written.
	finished bool

	buffer   [readAhead]byte
	buffered []byte
	// The kernel is given pointers to these, so they cannot be on a stack.
	message unix.Msghdr
	vectors [2]unix.Iovec
	short   [512]byte
}

// newSocket returns conn's socket under a descriptor of its own. It is not used before takeOver.
func newSocket(conn *session.Conn, isCaller bool) (*socket, error) {
	s := &socket{remote: conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()}
	out, in, err := conn.Secrets()
	if err != nil {
		return nil, err
	}
	if !isCaller {
		out, in = in, out
	}
	if out != nil {
		s.sealer, s.opener = &sealer{direction: direction{secret: out}}, &opener{direction: direction{secret: in}, source: s}
	}
	raw, err := conn.Socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, err
	}
	descriptors.Opened(s.fd)
	return s, nil
}

// takeOver readies s for data, once conn has carried all that it will.
func (s *socket) takeOver(conn *session.Conn, polled bool) {
	conn.AllowSlowReader()
	if s.widenWindow(); polled {
		s.file = os.NewFile(uintptr(s.fd), "link")
	}
}

// write takes a prefix of header followed by payload. It comes after a flush that has succeeded, and before another.
func (s *socket) write(header, payload []byte) (int, error) {
	if s.sealer != nil {
		return s.sealer.seal(header, payload), nil
	}
	return s.send(header, payload)
}

// flush returns nil once the kernel has all that write has taken.
func (s *socket) flush() error {
	for s.sealer != nil && len(s.sealer.pending) > 0 {
		n, err := s.send(nil, s.sealer.pending)
		if err != nil {
			return err
		}
		s.sealer.pending = s.sealer.pending[n:]
	}
	return nil
}

func (s *socket) send(header, payload []byte) (int, error) {
	// Without MSG_NOSIGNAL, a peer's death would end a host process that has not ignored SIGPIPE.
	if len(header)+len(payload) <= len(s.short) { // copying costs less than the kernel's handling of vectors
		size := copy(s.short[:], header) + copy(s.short[len(header):], payload)
		return result(unix.Syscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(&s.short)), uintptr(size), unix.MSG_NOSIGNAL, 0, 0))
	}
	defer clear(s.vectors[:])
	for i, part := range [...][]byte{header, payload} {
		s.vectors[i].Base = unsafe.SliceData(part)
		s.vectors[i].SetLen(len(part))
	}
	s.message.Iov = &s.vectors[0]
	s.message.SetIovlen(len(s.vectors))
	return result(unix.Syscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.message)), unix.MSG_NOSIGNAL))
}

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func (s *socket) read(dst []byte) (int, error) {
	if s.opener != nil {
		return s.opener.read(dst)
	}
	if len(s.buffered) == 0 {
		if len(dst) >= readAhead {
			return s.receive(dst)
		}
		n, err := s.receive(s.buffer[:])
		if err != nil {
			return 0, err
		}
		s.buffered = s.buffer[:n]
	}
	n := copy(dst, s.buffered)
	s.buffered = s.buffered[n:]
	return n, nil
}

func (s *socket) receive(dst []byte) (int, error) {
	switch n, err := result(unix.Syscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(unsafe.SliceData(dst))), uintptr(len(dst)), 0, 0, 0)); {
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	default:
		return n, nil
	}
}

// linger waits until the peer has acknowledged what was written, because closing
// a socket that has unread input resets it, and drops what it has not yet sent.
func (s *socket) linger(deadline time.Time) {
	for time.Now().Before(deadline) {
		n, err := s.receive(s.buffer[:])
		if n > 0 {
			continue
		}
		if s.unacknowledged() == 0 || !errors.Is(err, errWouldBlock) {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// finishWriting lets the peer read to the end of the stream.
func (s *socket) finishWriting() {
	s.finished = s.finished || unix.Shutdown(s.fd, unix.SHUT_WR) == nil // it fails only if the peer has gone
}

// await blocks, in Go's poller, until the socket is ready for event, or is interrupted or closed.
func (s *socket) await(event int16) {
	raw, _ := s.file.SyscallConn() // fails only for a nil file
	wait := raw.Read
	if event == unix.POLLOUT {
		wait = raw.Write
	}
	_ = wait(func(fd uintptr) bool { // an error is for the caller's next try to find
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, 0)
		return n > 0 || err != nil
	})
}

// interrupt ends every await, now and from now on.
func (s *socket) interrupt() {
	if s.file != nil {
		_ = s.file.SetDeadline(time.Unix(1, 0)) // fails only if it is closed
	}
}

// reset closes the socket without the clean end that would tell the peer that this rank has left.
func (s *socket) reset() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // fails only for a closed socket
	s.close()
}

// close lets the kernel go on sending what it has.
func (s *socket) close() {
	if descriptors.Closing(s.fd); s.file != nil {
		_ = s.file.Close()
	} else {
		_ = unix.Close(s.fd)
	}
}
