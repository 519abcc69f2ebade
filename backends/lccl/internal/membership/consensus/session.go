package consensus

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

type kind int

// The kinds of message, and what each has.
const (
	here        kind = iota + 1 // the sender has come: the Proposal for which it is prepared, if any, and the Ranks that it knows are gone
	excluded                    // the others go on without the receiver
	proposed                    // a Proposal
	listening                   // the sender has reached the barrier or, if it leads, all have
	ready                       // the sender is prepared
	failed                      // the Text of why it is not
	decided                     // the verdict: a Proposal
	outnumbered                 // the Ranks that are silent
	defeated                    // the Text of why too many attempts have failed
)

// A message travels as a 4-byte length and JSON.
type message struct {
	Kind     kind
	Proposal *Proposal `json:",omitempty"`
	Ranks    []int     `json:",omitempty"`
	Text     string    `json:",omitempty"`
}

// roomPerRank bounds a message. It holds a Text, however that is escaped.
const roomPerRank = 4096

func shorten(err error) string { return fmt.Sprintf("%.500s", err) }

// readMessage returns a message whose ranks are valid in a clique of size.
func readMessage(r io.Reader, size int) (m message, err error) {
	var length uint32
	if err := binary.Read(r, binary.LittleEndian, &length); err != nil {
		return m, err
	}
	if int(length) > size*roomPerRank {
		return m, fmt.Errorf("it sent a message of %d bytes", length)
	}
	encoded, err := io.ReadAll(io.LimitReader(r, int64(length)))
	if err != nil {
		return m, err
	}
	ascending := func(ranks []int) bool {
		last := -1
		for _, rank := range ranks {
			if rank <= last {
				return false
			}
			last = rank
		}
		return last < size
	}
	if json.Unmarshal(encoded, &m) != nil || !ascending(m.Ranks) ||
		m.Proposal == nil && (m.Kind == proposed || m.Kind == decided) || m.Proposal != nil && !ascending(m.Proposal.Members) {
		return message{}, errors.New("it sent a message that cannot be read")
	}
	return m, nil
}

// A session carries messages to and from one rank.
type session struct {
	peer     int
	conn     io.ReadWriteCloser
	messages chan message
	// broken is closed, and err set, once every message that came has been received.
	broken  chan struct{}
	err     error
	hungUp  chan struct{}
	hanging sync.Once
}

func newSession(conn io.ReadWriteCloser, peer, size int) *session {
	l := &session{
		peer: peer, conn: conn, messages: make(chan message), broken: make(chan struct{}), hungUp: make(chan struct{}),
	}
	go func() {
		defer close(l.broken)
		for {
			m, err := readMessage(conn, size)
			switch {
			case err != nil:
				l.err = fmt.Errorf("rank %d hung up: %w", peer, err)
				return
			case m.Kind == failed: // it must end the leader's attempt, whatever that is waiting for
				l.err = fmt.Errorf("on rank %d: %s", peer, m.Text)
				return
			}
			select {
			case l.messages <- m:
			case <-l.hungUp:
			}
		}
	}()
	return l
}

// send breaks the session if it fails, which the next receive reports.
func (l *session) send(ctx context.Context, m message) {
	const limit = 10 * time.Second // only a large message to a stopped rank has to wait at all
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	defer context.AfterFunc(ctx, l.close)()
	encoded, _ := json.Marshal(m) // numbers, bytes and strings cannot fail
	if _, err := l.conn.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(encoded))), encoded...)); err != nil {
		l.close()
	}
}

// receive returns the next message, which must be of one of kinds.
func (l *session) receive(ctx context.Context, kinds ...kind) (message, error) {
	select {
	case m := <-l.messages:
		if !slices.Contains(kinds, m.Kind) {
			return message{}, fmt.Errorf("rank %d sent a message of kind %d out of turn", l.peer, m.Kind)
		}
		return m, nil
	case <-l.broken:
		return message{}, l.err
	case <-ctx.Done():
		return message{}, fmt.Errorf("waiting for rank %d: %w", l.peer, context.Cause(ctx))
	}
}

// close ends the session and its goroutine. It may be called again.
func (l *session) close() {
	l.hanging.Do(func() {
		close(l.hungUp)
		_ = l.conn.Close() // nothing is buffered on our side of the kernel
	})
	<-l.broken
}
