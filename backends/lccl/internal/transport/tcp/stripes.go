package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/transport/stripe"
)

// Stream returns one of the streams to peer for purpose, which are numbered from 0. It takes over
// the links that carry it, of which it uses at most that many for sending. It is called once for each.
func (n *Node) Stream(peer int, purpose Purpose, number, most int) *stripe.Stream {
	return stripe.New(most, func(i int) stripe.Conn {
		return stripeConn{n.Link(peer, purpose.Numbered(number*stripe.Most+i))}
	})
}

// StreamNumber returns the number of the [Node.Stream] to which l belongs.
func (l *Link) StreamNumber() int { return l.Number() / stripe.Most }

// A stripeConn is a [stripe.Conn]. Where the kernel will not tell, its answers are zero, and a stream keeps one stripe.
type stripeConn struct{ *Link }

func (c stripeConn) Connected() bool {
	_, connected := c.Descriptor()
	return connected
}

func (c stripeConn) Unsent() int         { return c.queued(unix.SIOCOUTQNSD) }
func (c stripeConn) Unacknowledged() int { return c.queued(unix.SIOCOUTQ) }

func (c stripeConn) queued(request uint) (bytes int) {
	if fd, connected := c.Descriptor(); connected {
		bytes, _ = unix.IoctlGetInt(fd, request)
	}
	return bytes
}

func (c stripeConn) Stats() stripe.Stats {
	if fd, connected := c.Descriptor(); connected {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			return stripe.Stats{
				Acknowledged: info.Bytes_acked, Busy: time.Duration(info.Busy_time) * time.Microsecond,
				RoundTrip:      time.Duration(info.Rtt) * time.Microsecond,
				LeastRoundTrip: time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond, // which is all ones until measured
			}
		}
	}
	return stripe.Stats{}
}
