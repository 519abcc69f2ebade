package gpu

import (
	"cmp"
	"time"
	"unsafe"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
	"lccl/internal/digest"
)

// A Fingerprinter is an Engine whose captured collectives compare the ranks on the device, before they write.
//
// With any other, ranks that replay different graphs would get wrong outputs. So a graph's first collective
// follows a small one that checks the graph's identity, which is that collective's number. Each rank gives the
// number and its complement, each above its own rank. Their minima show whether any rank has a lower or a higher one.
// A message has no number, so two words that stand for its notice travel ahead of it, for the receiver to check.
type Fingerprinter interface{ ComparesOnDevice() }

const (
	rankBits     = 24
	identitySize = 16
)

// The values of a graph's differs. The second has a sender's rank added to it.
const (
	graphDiffers = iota + 1
	messageDiffers
)

// identityOf returns the two words for a number, without a rank. No other number's are both at least as high.
func identityOf(seq uint64) [2]uint64 { return [2]uint64{seq << rankBits, ^seq << rankBits} }

// enqueueIdentity puts the minimum of the ranks' identities in the graph, and returns where it will be.
func (e *execution) enqueueIdentity(engine Engine) (cuda.Pointer, error) {
	words, err := e.writeIdentity(e.op.Seq)
	if err != nil {
		return 0, err
	}
	span := Span{words, identitySize}
	return words, engine.Enqueue(&Op{
		Kind: backends.AllReduce, DType: backends.Uint64, Reduce: backends.Min, Seq: e.op.Seq, In: span, Out: span,
		Stream: e.flattener.stream, Timeout: e.timeout(), Captured: true, Borrow: e.flattener.lend,
	})
}

// writeIdentity returns scratch memory to which the graph writes a number's identity, with this rank.
func (e *execution) writeIdentity(number uint64) (cuda.Pointer, error) {
	words, err := e.flattener.lend(identitySize)
	for i, word := range identityOf(number) {
		if err == nil {
			signal := ptx.Signal{At: words.Add(8 * i), Value: word | uint64(e.comm.Rank()), Update: backends.Set}
			err = e.slot.kernels.Signal(e.flattener.stream, signal)
		}
	}
	return words, err
}

// An expectation is that some words, once they have arrived, are the identity of a number.
type expectation struct {
	words  cuda.Pointer
	number uint64
	code   uint32 // for differs
}

// check makes the graph tell the host, and wait for it, if the expectation fails.
func (e *execution) check(x expectation) (err error) {
	s := e.capturing.graph
	for i, word := range identityOf(x.number) {
		err = cmp.Or(err, e.slot.kernels.Wait(e.flattener.stream, ptx.Wait{
			At: x.words.Add(8 * i), Value: word, Timeout: time.Nanosecond, Stop: s.address(unsafe.Offsetof(counters{}.differs)), Code: x.code,
			Hold: ptx.Hold{Release: s.address(unsafe.Offsetof(counters{}.failed)), Limit: max(e.timeout(), defaultTimeout)},
		}))
	}
	return err
}

// checkGraph also shows the minima to the host, which can then name a rank.
func (e *execution) checkGraph(minima cuda.Pointer) error {
	shown := e.capturing.graph.address(unsafe.Offsetof(counters{}.minima))
	return cmp.Or(e.flattener.stream.Copy(shown, minima, identitySize), e.check(expectation{minima, e.op.Seq, graphDiffers}))
}

// addIdentities puts one before each of the form's messages, and returns what to expect of those that are received.
func (e *execution) addIdentities() (expected []expectation, err error) {
	var messages []Message
	for i, m := range messagesOf(e.op) {
		message, n := e.form.Messages[i], noticeOf(&m, false)
		identity := Message{Span{Size: identitySize}, message.Peer, message.IsSend}
		if number := digest.Of(0, int(n[0]), int(n[1]), int(n[2])); message.IsSend {
			identity.Pointer, err = e.writeIdentity(number)
		} else {
			identity.Pointer, err = e.flattener.lend(identitySize)
			expected = append(expected, expectation{identity.Pointer, number, messageDiffers + uint32(m.Peer)})
		}
		if err != nil {
			return nil, err
		}
		messages = append(messages, identity, message)
	}
	e.form.Messages = messages
	return expected, nil
}

// mismatch returns an error if the graph's check has found another graph on some rank. The caller holds the replays' mu.
func (s *graph) mismatch(rank int) error {
	w := s.words()
	switch code := int(w.differs.Load()); {
	case code == 0:
		return nil
	case code >= messageDiffers:
		sender := code - messageDiffers
		return backends.Faultf(backends.ErrMismatch, []int{min(rank, sender), max(rank, sender)},
			"rank %d replays a receive from a CUDA graph, and rank %d a send of another size, dtype or tag", rank, sender)
	}
	word := w.minima[0].Load()
	theirs := word >> rankBits
	if word >= identityOf(s.identity)[0] {
		word = w.minima[1].Load()
		theirs = ^word >> rankBits
	}
	peer := int(word & (1<<rankBits - 1))
	if peer == rank || peer >= len(s.link.members) {
		return backends.Faultf(backends.ErrMismatch, []int{rank},
			"rank %d replays the CUDA graph that starts with collective #%d, but another rank runs something else", rank, s.identity)
	}
	return backends.Faultf(backends.ErrMismatch, []int{min(rank, peer), max(rank, peer)},
		"rank %d replays the CUDA graph that starts with collective #%d, but rank %d the one that starts with #%d", rank, s.identity, peer, theirs)
}
