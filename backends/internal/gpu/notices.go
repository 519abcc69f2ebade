package gpu

import (
	"fmt"
	"slices"
	"time"

	"lccl/backends"
)

// A notice is what each end of a message tells the other, through the host.
type notice [4]int64

func noticeOf(m *backends.Op, batched bool) notice {
	n := notice{int64(m.In.Len() + m.Out.Len()), int64(m.DType), int64(m.Tag)}
	if batched {
		n[3] = 1
	}
	return n
}

func (n notice) String() string {
	text := fmt.Sprintf("%d %v with tag %d", n[0], backends.DType(n[1]), n[2])
	if n[3] != 0 {
		text += " in a batch"
	}
	return text
}

// notices is the Execution that compares the two ends of each of an operation's messages.
type notices struct {
	rank      int
	exchanges []*exchange // those that are unfinished
}

type exchange struct {
	isSend       bool
	mine, theirs notice
	ops          [2]backends.Op
	running      []backends.Execution
}

// announce tells the peers of op's messages. Notices match in the order of the calls, as the messages do.
func (c *communicator) announce(op *backends.Op) (*notices, error) {
	n := &notices{rank: c.Rank()}
	messages := messagesOf(op)
	for i := range messages {
		m := &messages[i]
		if m.Peer == c.Rank() {
			continue
		}
		x := &exchange{isSend: m.Kind == backends.Send, mine: noticeOf(m, op.Kind == backends.Batch)}
		own, other := c.sendTag, c.recvTag
		if !x.isSend {
			own, other = other, own
		}
		x.ops = [2]backends.Op{
			{Kind: backends.Recv, DType: backends.Int64, Peer: m.Peer, Tag: other, Out: backends.Slice(x.theirs[:])},
			{Kind: backends.Send, DType: backends.Int64, Peer: m.Peer, Tag: own, In: backends.Slice(x.mine[:])},
		}
		n.exchanges = append(n.exchanges, x)
		for i := range x.ops {
			x.ops[i].Unattended = true
			execution, err := c.host.Start(&x.ops[i])
			if err != nil {
				return n, err
			}
			x.running = append(x.running, execution)
		}
	}
	return n, nil
}

// Advance reports an error before it is done: the caller fails the host, and calls abandon.
func (n *notices) Advance(patience time.Duration) (done bool, err error) {
	n.exchanges = slices.DeleteFunc(n.exchanges, func(x *exchange) bool {
		x.running = slices.DeleteFunc(x.running, func(e backends.Execution) bool {
			if err != nil {
				return false
			}
			if done, err = e.Advance(patience); !done {
				patience = 0 // the others are only looked at, for a mismatch
			}
			return done
		})
		if err == nil && len(x.running) == 0 && x.mine != x.theirs {
			err = x.mismatch(n.rank)
		}
		return len(x.running) == 0
	})
	return len(n.exchanges) == 0, err
}

func (x *exchange) mismatch(rank int) error {
	from, to, sent, expected := rank, x.ops[0].Peer, x.mine, x.theirs
	if !x.isSend {
		from, to, sent, expected = to, from, expected, sent
	}
	return backends.Faultf(backends.ErrMismatch, []int{min(from, to), max(from, to)},
		"rank %d sends %v to rank %d, which expects %v; on a GPU, messages match in the order issued",
		from, sent, to, expected)
}

// abandon ends what is running on a host that has failed.
func (n *notices) abandon() {
	for _, x := range n.exchanges {
		for _, e := range x.running {
			abandon(e)
		}
	}
	n.exchanges = nil
}

func (n *notices) Awaited() ([]int, string) { return n.exchanges[0].running[0].Awaited() }

// messagesOf returns the sends and receives that op is made of.
func messagesOf(op *backends.Op) []backends.Op {
	switch op.Kind {
	case backends.Batch:
		return op.Launch.Messages
	case backends.Send, backends.Recv:
		return []backends.Op{*op}
	default:
		return nil
	}
}

// peersOf returns the other ends of op's messages, in order and each once.
func peersOf(op *backends.Op) (peers []int) {
	for _, m := range messagesOf(op) {
		peers = append(peers, m.Peer)
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}
