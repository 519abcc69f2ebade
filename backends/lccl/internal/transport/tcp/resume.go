package tcp

import (
	"encoding/binary"
	"errors"
	"io"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
)

// A position is what each end says first on a link's connection, the caller before the other.
type position struct {
	// Received counts the bytes that came on all earlier connections.
	Received uint64
	// Full asks the peer not to write on this one. Each new connection could otherwise add a socket's worth
	// to what a reader that is away has salvaged. Once it has read that, it has the connection replaced.
	Full bool
}

// mostSalvaged is the most unread bytes with which an end is not Full.
const mostSalvaged = 1 << 20

var (
	errHasRoom      = errors.New("the reader has room again")
	errNoDescriptor = errors.New("this process has no descriptor for the connection")
	errPreferred    = errors.New("a preferred route works again")
	errKnocked      = errors.New("the peer has lost the connection")
	errSuperseded   = errors.New("a later call has taken the link")
)

// resumption is the part of a Link that replaces its connection. The link's lock guards it.
type resumption struct {
	// full and paused are this end's and the peer's [position.Full].
	full, paused bool
	// attempt numbers the exchanges of positions. Only the latest may succeed, and exchanging is set while that one runs.
	attempt    int
	exchanging bool
	// connections counts those that have succeeded, and connecting is the number of the one that is being called for, if more.
	connections, connecting int
	// changed is closed, and replaced, when the link comes up or ends, or the peer knocks.
	changed chan struct{}
}

func (l *Link) announceChange() {
	close(l.changed)
	l.changed = make(chan struct{})
}

// exchange agrees with the peer on where each direction goes on, and brings the link up on conn, which it closes.
// The link is suspended, and attempt was taken before the peer could know that the call had succeeded.
func (l *Link) exchange(conn *session.Conn, attempt int) error {
	err := auth.During(l.node.ctx, conn.Socket, func() error { return l.swapPositions(conn, attempt) })
	if err != nil {
		_ = conn.Socket.SetLinger(0) // a clean end would tell the peer that this rank has left
	}
	_ = conn.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.exchanging = l.exchanging && l.attempt != attempt
	if errors.Is(err, io.EOF) { // likewise, this one does not tell of the peer's end
		return io.ErrUnexpectedEOF
	}
	return err
}

func (l *Link) swapPositions(conn *session.Conn, attempt int) error {
	var theirs position
	if conn.StopReadingAhead(); !l.isCaller() {
		if err := binary.Read(conn, binary.LittleEndian, &theirs); err != nil {
			return err
		}
	}
	// Once the peer has this end's position it may write on conn, which the next attempt must then find and salvage.
	// So the descriptor that will keep conn open is taken first.
	s, err := newSocket(conn, l.isCaller())
	if err != nil {
		l.failIfNeeded(err)
		return errNoDescriptor
	}
	l.replacing.Lock()
	defer l.replacing.Unlock()
	mine, err := l.salvage(attempt)
	if err == nil {
		err = binary.Write(conn, binary.LittleEndian, mine)
	}
	if err == nil && l.isCaller() {
		err = binary.Read(conn, binary.LittleEndian, &theirs)
	}
	if err != nil {
		s.close()
		return err
	}
	s.takeOver(conn, l.purpose.base() == Windows)
	if err = l.bringUp(s, attempt, mine, theirs); err != nil && !errors.Is(err, errSuperseded) {
		l.node.handler.Failed(err)
	}
	l.node.handler.Changed(l.purpose.base())
	return err
}

// beginAttempt suspends the link, and returns a number for exchange.
func (l *Link) beginAttempt() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.up {
		l.takeDown()
	}
	l.attempt++
	l.exchanging = true
	return l.attempt
}

// salvage reads the old socket dry, and closes it.
func (l *Link) salvage(attempt int) (position, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if attempt != l.attempt {
		return position{}, errSuperseded
	}
	if s := l.socket; s != nil {
		scratch := spareBlocks.Get().(*block)
		defer spareBlocks.Put(scratch)
		for n, err := s.read(scratch.bytes); err == nil; n, err = s.read(scratch.bytes) {
			l.salvaged.push(scratch.bytes[:n])
			l.received += uint64(n)
		}
		l.past, l.socket = l.stats(), nil
		s.reset()
	}
	return position{Received: l.received, Full: l.salvaged.size > mostSalvaged}, nil
}

// bringUp takes over s, even if it fails.
func (l *Link) bringUp(s *socket, attempt int, mine, theirs position) error {
	n := l.node
	l.mu.Lock()
	defer l.mu.Unlock()
	l.socket = s
	lacking := l.sent - theirs.Received
	switch {
	case attempt != l.attempt || l.finished || n.ctx.Err() != nil:
		return errSuperseded
	case theirs.Received > l.sent || lacking > uint64(l.kept.size()):
		return backends.Faultf(backends.ErrUnreachable, []int{l.peer}, "rank %d was cut off from rank %d: their connection broke "+
			"after %d of %d bytes, and something between them, such as a proxy, had acknowledged more", l.peer, n.Rank, theirs.Received, l.sent)
	}
	l.up, l.full, l.paused = true, mine.Full, theirs.Full
	l.connections++
	l.silence = silence{}
	l.unsent = int(lacking)
	l.kept.keepLast(l.unsent)
	l.announceChange()
	if l.full && l.salvaged.size == 0 { // it was read during the exchange
		l.suspend(errHasRoom)
	} else if l.deliver() > 0 {
		l.tendAfter(time.Millisecond)
	}
	return nil
}

func (l *Link) isCaller() bool { return l.node.Rank < l.peer }
