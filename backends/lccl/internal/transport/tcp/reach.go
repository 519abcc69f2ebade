package tcp

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/poll"
)

// ProofTime is how long the proof of a rank's end may take to follow a sign of it, such as a refused call.
const ProofTime = 2 * time.Second

// keepAlive sets options that fail only on a closed socket, which its reader then reports.
func (n *Node) keepAlive(conn *net.TCPConn) {
	// The kernel gives up at the first beat that is due after the user timeout, whatever the count.
	const beats = 10
	every := max((n.Silence / beats).Truncate(time.Second), time.Second)
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: every, Interval: every, Count: 2 * beats})
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(n.Silence.Milliseconds()))
		})
	}
}

// isSilence reports whether the kernel has ended a connection for want of an answer.
func isSilence(err error) bool {
	return errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
}

func (n *Node) cannotReach(peer int, err error) error {
	if u, ok := errors.AsType[*unreachable](err); ok && u.exhausted {
		return backends.Faultf(backends.ErrSystem, []int{n.Rank}, "rank %d cannot call rank %d: %v", n.Rank, peer, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d cannot reach rank %d: %v; LCCL_SOCKET_IFNAME chooses the interfaces", n.Rank, peer, err)
}

func (n *Node) cutOff(peer int, err error) error {
	if !isSilence(err) {
		return backends.Faultf(backends.ErrUnreachable, []int{peer},
			"rank %d was cut off from rank %d: their connection broke (%v)", peer, n.Rank, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d was cut off from rank %d: its host has not answered for %v (LCCL_HEARTBEAT_TIMEOUT)", peer, n.Rank, n.Silence)
}

// Explain returns the fault for a connection to peer that cause has ended, or kept from being made.
// It returns nil if that is because peer has died or left. It may take [ProofTime] to tell.
func (n *Node) Explain(peer int, cause error) error {
	u, failedCall := errors.AsType[*unreachable](cause)
	switch {
	case failedCall && u.exhausted:
		return n.cannotReach(peer, cause)
	case n.HasLeft(peer):
		return nil
	case failedCall && (!u.refused && !u.hungUp && !u.stranger || n.isStillThere(peer)):
		return n.cannotReach(peer, cause)
	case !failedCall && (isSilence(cause) || n.isStillThere(peer)):
		return n.cutOff(peer, cause)
	}
	return nil
}

// isStillThere reports whether peer is seen to be in the clique, after a sign that it is not.
func (n *Node) isStillThere(peer int) bool {
	ctx, cancel := context.WithTimeout(n.ctx, ProofTime)
	defer cancel()
	if n.Watches(peer) {
		err := poll.Until(ctx, func() (bool, error) { return !n.Watches(peer), nil })
		return errors.Is(err, context.DeadlineExceeded)
	}
	_, err := n.Ask(ctx, peer)
	return err == nil
}

// Ask returns the Status of peer's handler.
func (n *Node) Ask(ctx context.Context, peer int) (answer []byte, err error) {
	s, err := n.call(ctx, peer, inquiry)
	if err != nil {
		return nil, err
	}
	defer s.close()
	err = during(ctx, s.conn, func() (err error) {
		_, answer, err = readNotice(s)
		return err
	})
	return answer, err
}

// CallToShrink connects to the function that peer gave to Start. It works after a failure.
// Its error is a fault, which says nothing of whether peer is alive.
func (n *Node) CallToShrink(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
	s, err := n.call(ctx, peer, shrink)
	if err != nil {
		return nil, n.cannotReach(peer, err)
	}
	return s, nil
}
