package gpu

import (
	"context"
	"slices"
	"time"

	"lccl/backends"
)

// The tags of a checker's messages.
const (
	confirmationTag = iota
	requestTag
)

// A checkedMessage is this rank's end of a message of a [Spoiler].
type checkedMessage struct {
	peer         int // among the link's ranks
	isSend       bool
	mine, theirs notice

	// incoming receives a receiver's confirmation, or a sender's request, until that has come.
	incoming backends.Execution
	// isRequested and isConfirmed are a sender's.
	isRequested, isConfirmed bool
}

func checkedMessagesOf(op *backends.Op, rank int, members []int) (checked []checkedMessage) {
	for _, m := range messagesOf(op) {
		if peer, _ := slices.BinarySearch(members, m.Peer); m.Peer != rank {
			checked = append(checked, checkedMessage{peer: peer, isSend: m.Kind == backends.Send, mine: noticeOf(&m, false)})
		}
	}
	return checked
}

// confirmMessages returns once this rank's kernel has ended, and each sender has confirmed its message.
//
// A sender confirms a message if it finds that it has not aborted, after either end's kernel has ended. Its own
// would not do for a batch: that may also hold a receive, whose send is behind the very latch that waits for the
// confirmation. So the receiver of a batch requests each when its kernel has ended.
func (k *checker) confirmMessages(c *check) error {
	var outgoing []backends.Execution
	defer func() {
		k.lingering = append(k.lingering, outgoing...)
		for _, m := range c.messages {
			if m.incoming != nil {
				k.lingering = append(k.lingering, m.incoming)
			}
		}
	}()
	if err := k.expect(c); err != nil {
		return err
	}
	for began, reached := time.Now(), false; !reached; {
		k.sweep()
		reached = c.latch.isReached()
		due := c.due(reached)
		if err := context.Cause(k.comm.life); err != nil { // second, as it ends before any kernel is aborted
			return err
		}
		for _, m := range due {
			sending, err := k.host.Start(m.hostMessage(backends.Send, confirmationTag))
			if err != nil {
				return err
			}
			outgoing = append(outgoing, sending)
		}
		if !reached {
			napSince(began)
		}
	}
	k.request(c)
	for ; len(outgoing) > 0; outgoing = outgoing[1:] {
		if err := k.await(outgoing[0]); err != nil {
			outgoing = outgoing[1:]
			return err
		}
	}
	return k.awaitConfirmations(c)
}

// hostMessage returns what carries one end's notice to the other. A request may find that its peer has finished and left.
func (m *checkedMessage) hostMessage(kind backends.Kind, tag int) *backends.Op {
	op := &backends.Op{Kind: kind, DType: backends.Int64, Peer: m.peer, Tag: tag, Optional: tag == requestTag, Unattended: true}
	if kind == backends.Send {
		op.In = backends.Slice(m.mine[:])
	} else {
		op.Out = backends.Slice(m.theirs[:])
	}
	return op
}

// expect starts the receives of confirmations and requests.
func (k *checker) expect(c *check) (err error) {
	for i := 0; i < len(c.messages) && err == nil; i++ {
		if m := &c.messages[i]; !m.isSend {
			m.incoming, err = k.host.Start(m.hostMessage(backends.Recv, confirmationTag))
		} else if c.op.Kind == backends.Batch {
			m.incoming, err = k.host.Start(m.hostMessage(backends.Recv, requestTag))
		}
	}
	return err
}

// due returns the sends to confirm now. Confirmations match in order, so none overtakes one for the same peer.
func (c *check) due(reached bool) (due []*checkedMessage) {
	var behind []int
	for i := range c.messages {
		m := &c.messages[i]
		if !m.isSend || m.isConfirmed {
			continue
		}
		if m.incoming != nil {
			if done, err := m.incoming.Advance(0); done {
				m.incoming, m.isRequested = nil, err == nil
			}
		}
		if m.isConfirmed = reached || m.isRequested && !slices.Contains(behind, m.peer); m.isConfirmed {
			due = append(due, m)
		} else {
			behind = append(behind, m.peer)
		}
	}
	return due
}

func (k *checker) request(c *check) {
	for i := range c.messages {
		if m := &c.messages[i]; !m.isSend && c.op.Kind == backends.Batch {
			// If this fails, either the confirmation has been sent, or its receive fails too.
			if sending, err := k.host.Start(m.hostMessage(backends.Send, requestTag)); err == nil {
				k.lingering = append(k.lingering, sending)
			}
		}
	}
}

func (k *checker) awaitConfirmations(c *check) error {
	for i := range c.messages {
		m := &c.messages[i]
		if m.isSend {
			continue
		}
		err := k.await(m.incoming)
		if m.incoming = nil; err != nil {
			return err
		}
		if m.theirs != m.mine {
			return backends.ErrMismatch // the execution's own comparison has the words
		}
	}
	return nil
}

// await ends at the latest when the host is aborted.
func (k *checker) await(e backends.Execution) error {
	for {
		k.sweep()
		if done, err := e.Advance(checkPatience); done {
			return err
		}
	}
}

// sweep moves the lingering messages on, and drops those that have ended.
func (k *checker) sweep() {
	k.lingering = slices.DeleteFunc(k.lingering, func(e backends.Execution) bool {
		done, _ := e.Advance(0) // a failure of the host also ends what a check waits for
		return done
	})
}
