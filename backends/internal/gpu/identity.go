package gpu

import (
	"cmp"
	"time"
	"unsafe"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A Fingerprinter is an Engine whose captured collectives compare the ranks on the device, before they write.
//
// With any other, ranks that replay different graphs would get wrong outputs. So a graph's first collective
// follows a small one that checks the graph's identity, which is that collective's number. Each rank gives the
// number and its complement, each above its own rank. Their minima show whether any rank has a lower or a higher one.
type Fingerprinter interface{ ComparesOnDevice() }

const (
	rankBits     = 24
	identitySize = 16
)

// identityOf returns the two words for a number, without a rank. No other number's are both at least as high.
func identityOf(seq uint64) [2]uint64 { return [2]uint64{seq << rankBits, ^seq << rankBits} }

// enqueueIdentity puts the minimum of the ranks' identities in the graph, and returns where it will be.
func (e *execution) enqueueIdentity(engine Engine) (cuda.Pointer, error) {
	words, err := e.flattener.lend(identitySize)
	for i, word := range identityOf(e.op.Seq) {
		if err == nil {
			signal := ptx.Signal{At: words.Add(8 * i), Value: word | uint64(e.comm.Rank()), Update: backends.Set}
			err = e.slot.kernels.Signal(e.flattener.stream, signal)
		}
	}
	if err != nil {
		return 0, err
	}
	return words, e.enqueueWords(engine, backends.Min, Span{words, identitySize})
}

// enqueueWords puts an all_reduce of this package's own in the graph.
func (e *execution) enqueueWords(engine Engine, reduce backends.ReduceOp, words Span) error {
	return engine.Enqueue(&Op{
		Kind: backends.AllReduce, DType: backends.Uint64, Reduce: reduce, Seq: e.op.Seq, In: words, Out: words,
		Stream: e.flattener.stream, Timeout: e.timeout(), Captured: true, Borrow: e.flattener.lend,
	})
}

// checkIdentity makes the graph tell the host, and wait for it, unless the minima are this graph's identity.
// It shows them to the host, which can then name a rank.
func (e *execution) checkIdentity(minima cuda.Pointer) error {
	s, stream := e.capturing.graph, e.flattener.stream
	err := stream.Copy(s.address(unsafe.Offsetof(counters{}.minima)), minima, identitySize)
	for i, word := range identityOf(e.op.Seq) {
		err = cmp.Or(err, e.slot.kernels.Wait(stream, ptx.Wait{
			At: minima.Add(8 * i), Value: word, Timeout: time.Nanosecond, Stop: s.address(unsafe.Offsetof(counters{}.differs)), Code: 1,
			Release: s.address(unsafe.Offsetof(counters{}.failed)),
		}))
	}
	return err
}

// mismatch returns an error if the graph's check has found another graph on some rank. The caller holds the replays' mu.
func (s *graph) mismatch(rank int) error {
	w := s.words()
	if w.differs.Load() == 0 {
		return nil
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
