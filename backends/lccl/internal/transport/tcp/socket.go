package tcp

import (
	"errors"
	"io"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"lccl/internal/descriptors"
)

// errWouldBlock is a temporary net.Error, after which crypto/tls can go on reading.
var errWouldBlock error = syscall.EAGAIN

// readAhead lets one system call fetch a header and a small payload together.
const readAhead = 4 << 10

// A socket is a non-blocking descriptor that Go's poller does not know.
type socket struct {
	fd       int
	buffer   [readAhead]byte
	buffered []byte
	// The kernel is given pointers to these, so they cannot be on a stack.
	message unix.Msghdr
	vectors [2]unix.Iovec
	short   [512]byte
}

func detach(conn syscall.Conn) (*socket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := new(socket)
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, err
	}
	descriptors.Opened(s.fd)
	s.widenWindow()
	return s, nil
}

// widenWindow lets the peer send a round trip's worth at once. The kernel would open the window only by the rate
// at which it sees the socket read, which takes many operations, and longer for a stripe that waits for others.
//
// SO_RCVBUF would turn that tuning off, and is mostly limited to a few hundred KiB. Raising SO_RCVLOWAT also
// makes room for that many bytes, and the room stays when it is lowered again. No memory is taken until it is used.
func (s *socket) widenWindow() {
	const rate, most = 1 << 30, 4 << 20 // bytes a second, and bytes
	if info, err := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
		roundTrip := time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond
		for _, mark := range [...]int{min(int(roundTrip.Seconds()*rate), most), 1} {
			_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark) // fails only for a closed socket
		}
	}
}

func (s *socket) write(header, payload []byte) (int, error) {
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
		// The end of the stream counts as a byte.
		if unsent, _ := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ); unsent <= 1 || !errors.Is(err, errWouldBlock) {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

func (s *socket) close() {
	descriptors.Closing(s.fd)
	_ = unix.Close(s.fd) // the kernel goes on sending what it has
}

// A carrier is the socket as crypto/tls reads and writes it. crypto/tls cannot
// resume a write, so all of each is accepted here, and goes out by flush.
type carrier struct {
	socket  *socket
	pending []byte
	flushed int
}

func (c *carrier) Read(dst []byte) (int, error) { return c.socket.receive(dst) }

func (c *carrier) Write(src []byte) (int, error) {
	c.pending = append(c.pending, src...)
	return len(src), nil
}

func (c *carrier) flush() error {
	for c.flushed < len(c.pending) {
		n, err := c.socket.write(nil, c.pending[c.flushed:])
		if err != nil {
			return err
		}
		c.flushed += n
	}
	c.pending, c.flushed = c.pending[:0], 0
	return nil
}
