package gpu

import (
	"cmp"
	"math"
	"sync/atomic"
	"unsafe"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
	"lccl/internal/digest"
)

// No host confirms the replay of a [Spoiler]'s operation, so the graph has to. It does that with stamps:
// tokens that differ at each replay, so that stale ones do not pass, and that a rank withholds once it has failed.
// A rank marks its graphs as failed before it aborts any kernel.
//
//   - After a collective, the ranks sum their stamps. The sum is right only if it has every rank's,
//     and so only if no rank had aborted when its own part of the collective ended.
//   - A message cannot be followed by a second one, as that would wait for the sender's whole batch, which may
//     wait for this receiver. Instead its stamp travels with it, added to a checksum of its bytes.
//
// The operation's latch compares what has arrived with what must. If they differ, it waits for the host.

const (
	checkSize = int(unsafe.Sizeof(ptx.Check{}))
	// travellingSize covers the words of a check that a message takes along.
	travellingSize = int(unsafe.Offsetof(ptx.Check{}.ExpectedLabel))
	sumOffset      = int(unsafe.Offsetof(ptx.Check{}.Sum))
	expectedOffset = int(unsafe.Offsetof(ptx.Check{}.ExpectedSum))
)

// The Source of a check. The second has a sender's rank added to it.
const (
	fromCollective = iota + 1
	fromSender
)

// checks are in a run of scratch memory.
type checks struct {
	first cuda.Pointer
	count int
	// received has the payload that belongs to each, for messages.
	received []Span
}

// A reportedCheck is a [ptx.Check] that a latch has shown to the host.
type reportedCheck struct{ label, _, expectedLabel, _, source atomic.Uint64 }

// needsStamps reports whether the execution, which is being captured, does.
func (e *execution) needsStamps() bool {
	_, spoils := e.slot.provider.(Spoiler)
	return spoils && e.comm.Size() > 1
}

func (e *execution) stamp(at, count cuda.Pointer, weights ptx.Check) error {
	failed := e.capturing.graph.address(unsafe.Offsetof(counters{}.failed))
	return e.slot.kernels.Stamp(e.flattener.stream, ptx.Stamp{At: at, Count: count, Failed: failed, Weights: weights})
}

// sumStamps follows a collective. Each rank's has a weight of its own, so none can stand in for another.
func (e *execution) sumStamps(engine Engine) (err error) {
	c := e.capturing
	if c.checks.first, err = e.flattener.lend(checkSize); err != nil {
		return err
	}
	c.checks.count = 1
	weightOf := func(rank int) uint64 { return digest.Of(e.op.Seq, rank) | 1 }
	weights := ptx.Check{Sum: weightOf(e.comm.Rank()), Source: fromCollective}
	for rank := range e.comm.Size() {
		weights.ExpectedSum += weightOf(rank)
	}
	if err := e.stamp(c.checks.first, c.graph.address(unsafe.Offsetof(counters{}.stamped)), weights); err != nil {
		return err
	}
	return e.enqueueWords(engine, backends.Sum, Span{c.checks.first.Add(sumOffset), backends.Uint64.Size()})
}

// labelOf stands for a message's size, dtype and tag. Its high half follows from its low half, which tells it from junk.
func labelOf(low uint32) uint64 { return digest.Of(uint64(low), 0)&^math.MaxUint32 | uint64(low) }

// stampMessages puts a label and a stamp ahead of each of the form's messages.
func (e *execution) stampMessages() error {
	c, stream, messages := e.capturing, e.flattener.stream, e.form.Messages
	// The checks of receives come first, as the latch takes one run.
	first, err := e.flattener.lend(len(messages) * checkSize)
	if err != nil {
		return err
	}
	counts, err := e.comm.replays.messageCountsOf(e.link)
	if err != nil {
		return err
	}
	if !c.graph.hasMessages {
		if c.graph.hasMessages, err = true, stream.WaitExternal(counts.updated); err != nil {
			return err
		}
	}
	c.checks.first, e.form.Messages = first, nil
	last := first.Add(len(messages) * checkSize)
	for i, m := range messagesOf(e.op) {
		message, n := messages[i], noticeOf(&m, false)
		count, err := counts.of(&e.comm.replays, m.Peer, message.IsSend)
		if err != nil {
			return err
		}
		weight := digest.Of(0, int(n[0]), int(n[1]), int(n[2])) | 1
		label := labelOf(uint32(weight >> 32))
		at := first.Add(c.checks.count * checkSize)
		if message.IsSend {
			last = last.Add(-checkSize)
			at = last
			err = cmp.Or(e.stamp(at, count, ptx.Check{Label: label, Sum: weight}), e.checksum(message.Span, at.Add(sumOffset)))
		} else {
			c.checks.count, c.checks.received = c.checks.count+1, append(c.checks.received, message.Span)
			err = e.stamp(at, count, ptx.Check{ExpectedLabel: label, ExpectedSum: weight, Source: fromSender + uint64(m.Peer)})
		}
		if err != nil {
			return err
		}
		e.form.Messages = append(e.form.Messages, Message{Span{at, travellingSize}, message.Peer, message.IsSend}, message)
	}
	return counts.updated.RecordExternal(stream)
}

// checksumReceived follows the messages.
func (e *execution) checksumReceived() (err error) {
	c := &e.capturing.checks
	for i, payload := range c.received {
		err = cmp.Or(err, e.checksum(payload, c.first.Add(i*checkSize+expectedOffset)))
	}
	return err
}

func (e *execution) checksum(payload Span, sum cuda.Pointer) error {
	return e.slot.kernels.Checksum(e.flattener.stream, ptx.Checksum{Data: payload.Pointer, Size: payload.Size, Sum: sum})
}

// fault returns what a message's check has found, if anything. That of a collective cannot say
// which rank has failed, so it is left to the news of that rank, or to the timeout.
func (c *reportedCheck) fault(rank int) error {
	source := c.source.Load()
	if source < fromSender {
		return nil
	}
	sender := int(source - fromSender)
	if label := c.label.Load(); label != c.expectedLabel.Load() && label == labelOf(uint32(label)) {
		return backends.Faultf(backends.ErrMismatch, []int{min(rank, sender), max(rank, sender)},
			"rank %d replays a receive from a CUDA graph, and rank %d a send of another size, dtype or tag", rank, sender)
	}
	return backends.Faultf(backends.ErrPeerLost, []int{sender},
		"rank %d failed or left in the middle of a send, whose receive rank %d replays from a CUDA graph", sender, rank)
}
