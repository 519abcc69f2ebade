package tcp

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/internal/poll"
)

// What a peer's kernel has acknowledged stays there to be read, whatever becomes of the sender and
// its host. Anything else is lost if the sender closes a socket that has unread input, or its host ends.

// Unacknowledged returns how many of the bytes written have yet to reach the peer's kernel.
// If they never can, the link ends. Any goroutine may call it, but not during Disconnect.
func (l *Link) Unacknowledged() int {
	s := l.socket.Load()
	if s == nil {
		return 0
	}
	// The peer may be waiting for this end's acknowledgement in the same way, so that is not to be delayed.
	_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) // which only saves time
	unsent, _ := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)                   // fails only for a listener
	if l.node.ctx.Err() != nil {                                         // the end of the stream counts as a byte
		return max(unsent-1, 0)
	}
	info, err := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && unsent > 0 && info.State != unix.BPF_TCP_ESTABLISHED {
		l.end(io.ErrClosedPipe)
	}
	return unsent
}

// RequestDrain has the peer call its [Handler.Drain] until nothing is Unacknowledged.
// Its kernel may have no room for more until someone reads.
func (l *Link) RequestDrain() {
	n := l.node
	if l.draining.Swap(true) {
		return
	}
	n.spawn(func() {
		defer l.draining.Store(false)
		conn, err := n.Call(n.ctx, l.peer, uint32(drain))
		if err != nil {
			if n.handler.AwaitVerdict() && l.Unacknowledged() > 0 {
				if fault := n.handler.Explain(l.peer, err); fault != nil {
					n.handler.Failed(fault)
				}
			}
			return
		}
		defer conn.Close()
		_ = poll.Until(n.ctx, func() (bool, error) { return l.Unacknowledged() == 0 || l.Ended(), nil })
	})
}

// drainPause is how long a drain waits for more, each time that it has read all there is.
const drainPause = 2 * time.Millisecond

// drainFor serves a RequestDrain, which lasts until peer hangs up.
func (n *Node) drainFor(peer int, conn *session.Conn) {
	defer conn.Close()
	for n.ctx.Err() == nil {
		if n.handler.Drain(peer) {
			continue
		}
		_ = conn.Socket.SetReadDeadline(time.Now().Add(drainPause)) // fails only if conn is closed
		if _, err := conn.Socket.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}
