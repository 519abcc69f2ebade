package session

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/auth"
)

const (
	// accepted is the byte that ends a handshake. No TLS record, such as an alert, starts with it.
	accepted = 0
	// maxHandshake is several times what a member sends. crypto/tls would buffer 256 KiB for each stranger.
	maxHandshake = 8 << 10
)

// A Conn is a connection to a member.
type Conn struct {
	net.Conn // Socket, or TLS over it
	Socket   *net.TCPConn
	carrier  *carrier
}

// A carrier is what crypto/tls takes for the connection, so that the way of its bytes can be changed.
type carrier struct {
	net.Conn
	in  io.Reader
	out io.Writer
}

func (c *carrier) Read(dst []byte) (int, error)  { return c.in.Read(dst) }
func (c *carrier) Write(src []byte) (int, error) { return c.out.Write(src) }

// newConn starts one side of TLS on socket, and has the kernels exchange heartbeats.
func (p *Port) newConn(socket *net.TCPConn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *Conn {
	c := &Conn{Socket: socket, carrier: &carrier{socket, io.LimitReader(socket, maxHandshake), socket}}
	c.Conn = side(c.carrier, config)
	// The kernel gives up at the first beat that is due after the user timeout, whatever the count.
	const beats = 10
	every := max((p.Silence / beats).Truncate(time.Second), time.Second)
	// Socket options fail only on a closed socket, which its reader then reports.
	_ = socket.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: every, Interval: every, Count: 2 * beats})
	c.setUserTimeout(p.Silence)
	return c
}

func (c *Conn) endHandshake(stayEncrypted bool) {
	if c.carrier.in = c.Socket; !stayEncrypted {
		c.Conn, c.carrier = c.Socket, nil
	}
}

func (c *Conn) setUserTimeout(d time.Duration) {
	if raw, err := c.Socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(d.Milliseconds()))
		})
	}
}

// AllowSlowReader is for a connection that carries data. The kernel's limit on silence would also end
// one whose reader is only slow or stopped, so this lifts it. The count of heartbeats still holds.
func (c *Conn) AllowSlowReader() { c.setUserTimeout(0) }

// IsSilence reports whether err is the kernel's for a connection that it ended for want of an answer.
func IsSilence(err error) bool {
	return errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
}

// Accept lets the caller's [Port.Call] return. If it cannot, it closes c and reports false.
func (c *Conn) Accept() bool {
	_, err := c.Write([]byte{accepted})
	if err != nil {
		_ = c.Close()
	}
	return err == nil
}

// EncryptOver returns c's TLS stream, whose records from now on go through records instead
// of the Socket. It returns nil if c is in clear text.
func (c *Conn) EncryptOver(records io.ReadWriter) *tls.Conn {
	if c.carrier == nil {
		return nil
	}
	c.carrier.in, c.carrier.out = records, records
	return c.Conn.(*tls.Conn)
}

// Close closes the Socket, without a word in TLS. It never fails.
func (c *Conn) Close() error {
	auth.Close(c.Socket)
	return nil
}
