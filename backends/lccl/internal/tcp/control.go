package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
)

// The control connections join each rank to the one before it and to its parent
// in a binary tree. The tree takes news everywhere in few steps, and the chain
// keeps it together when a rank dies or leaves. They are silent until then.
func lowerNeighbors(rank int) []int {
	if rank == 0 {
		return nil
	}
	return slices.Compact([]int{(rank - 1) / 2, rank - 1})
}

// A neighbor is the other end of a control connection.
type neighbor struct {
	*session
	// heard is closed when its last notice has been acted on.
	heard <-chan struct{}
}

// The kinds of notice: a byte, a 2-byte length, and that many bytes.
const (
	goodbye = iota + 1
	failure
	superseded
	status
)

// MaxNotice bounds a report or a status.
const MaxNotice = 2048

// tell sends a notice. A connection carries three at most, which its buffer always
// has room for. An error is left for the reader of the connection to find.
func (s *session) tell(kind byte, body []byte) {
	body = body[:min(len(body), MaxNotice)]
	_, _ = s.Write(append(binary.LittleEndian.AppendUint16([]byte{kind}, uint16(len(body))), body...))
}

func readNotice(r io.Reader) (kind byte, body []byte, err error) {
	var head [3]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return 0, nil, err
	}
	size := binary.LittleEndian.Uint16(head[1:])
	if head[0] < goodbye || head[0] > status || size > MaxNotice {
		return 0, nil, fmt.Errorf("it sent a notice of kind %d and size %d", head[0], size)
	}
	body = make([]byte, size)
	_, err = io.ReadFull(r, body)
	return head[0], body, err
}

func (n *Node) callNeighbor(peer int) {
	s, err := n.call(n.ctx, peer, control)
	if err == nil {
		n.addNeighbor(peer, s)
	} else if n.ctx.Err() == nil {
		n.handler.Failed(n.cannotReach(peer, err))
	}
}

func (n *Node) cannotReach(peer int, err error) error {
	if u, ok := errors.AsType[*unreachable](err); ok && u.exhausted {
		return backends.Faultf(backends.ErrSystem, []int{n.Rank}, "rank %d cannot call rank %d: %v", n.Rank, peer, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d cannot reach rank %d: %v; LCCL_SOCKET_IFNAME chooses the interfaces", n.Rank, peer, err)
}

func (n *Node) addNeighbor(peer int, s *session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.report != nil {
		s.tell(failure, n.report)
	}
	if n.superseded {
		s.tell(superseded, nil)
	}
	if n.ctx.Err() != nil || n.neighbors[peer] != nil {
		s.tell(goodbye, nil)
		s.hang()
		return
	}
	heard := make(chan struct{})
	n.neighbors[peer] = &neighbor{s, heard}
	n.running.Go(func() {
		defer close(heard)
		n.watch(peer, s)
	})
}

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

// Unwatched returns the lower neighbors that this rank has not reached yet.
func (n *Node) Unwatched() []int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(lowerNeighbors(n.Rank), func(r int) bool { return n.neighbors[r] != nil })
}

// watch listens to a neighbor until one of the two leaves.
func (n *Node) watch(peer int, s *session) {
	defer s.hang()
	err := during(n.ctx, s.conn, func() error {
		for {
			switch kind, body, err := readNotice(s); {
			case err == nil && kind == failure:
				n.Report(body)
				n.handler.Reported(body)
			case err == nil && kind == superseded:
				n.Supersede()
			default:
				return err
			}
		}
	})
	n.mu.Lock() // the neighbor may hang up on our goodbye before Leave has finished
	left := n.ctx.Err() != nil
	n.mu.Unlock()
	switch {
	case err == nil || left:
	case errors.Is(err, io.EOF):
		n.handler.Failed(backends.Faultf(backends.ErrDied, []int{peer}, "rank %d died", peer))
	case isSilence(err):
		n.handler.Failed(n.cutOff(peer))
	default:
		n.handler.Failed(backends.Faultf(backends.ErrPeerLost, []int{peer}, "rank %d died or was cut off: %v", peer, err))
	}
}

// isSilence reports whether the kernel has ended a connection for want of an answer.
func isSilence(err error) bool {
	return errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
}

func (n *Node) cutOff(peer int) error {
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d was cut off from rank %d: its host has not answered for %v (LCCL_HEARTBEAT_TIMEOUT)", peer, n.Rank, n.Silence)
}

// Report spreads a failure to every rank, unless one has passed through here already.
func (n *Node) Report(report []byte) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.report != nil || n.ctx.Err() != nil {
		return
	}
	n.report = slices.Clone(report)
	for _, s := range n.neighbors {
		s.tell(failure, report)
	}
}

// Supersede spreads the news that some of the ranks have gone on together in another clique.
func (n *Node) Supersede() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.superseded || n.ctx.Err() != nil {
		return
	}
	n.superseded = true
	for _, s := range n.neighbors {
		s.tell(superseded, nil)
	}
}

// Superseded reports whether the news of a Supersede has come.
func (n *Node) Superseded() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.superseded
}

// Ask returns the Status of peer's handler.
func (n *Node) Ask(ctx context.Context, peer int) (answer []byte, err error) {
	s, err := n.call(ctx, peer, inquiry)
	if err != nil {
		return nil, err
	}
	defer s.hang()
	err = during(ctx, s.conn, func() (err error) {
		_, answer, err = readNotice(s)
		return err
	})
	return answer, err
}

// ErrGone means that a rank's host answers, but the rank has died or left.
var ErrGone = errors.New("the rank has gone")

// Muster connects to the function that peer gave to Start. It works after a failure.
func (n *Node) Muster(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
	s, err := n.reach(ctx, peer, muster)
	if errors.Is(err, ErrGone) {
		n.hearOut(peer)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// hearOut waits for what a peer that has gone sent before. A rank that was stopped has yet to read it.
func (n *Node) hearOut(peer int) {
	n.mu.Lock()
	gone := n.neighbors[peer]
	n.mu.Unlock()
	if gone != nil {
		select {
		case <-gone.heard:
		case <-time.After(lingerTime):
		}
	}
}

// reach is call, with an error that is ctx's, ErrGone, or a fault.
func (n *Node) reach(ctx context.Context, peer int, purpose Purpose) (*session, error) {
	s, err := n.call(ctx, peer, purpose)
	u, failed := errors.AsType[*unreachable](err)
	switch {
	case !failed:
		return s, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case !u.exhausted && (u.refused || u.hungUp || u.stranger):
		return nil, ErrGone
	}
	return nil, n.cannotReach(peer, err)
}
