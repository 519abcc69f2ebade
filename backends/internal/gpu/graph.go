package gpu

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A graph records the operations that one CUDA graph has on one link. Each replay runs them one after another.
//
// The host takes no part in a replay. So the graph counts in pinned memory how many of them have begun
// and ended, over all its replays, and asks there before the first whether it may go on.
type graph struct {
	link     *link
	lifetime *cuda.Lifetime
	memory   cuda.Pinned // its counters

	// The operation whose turn it is to be launched owns these.
	tail        *mark // the end of the last operation, as a captured event
	tailStream  cuda.Stream
	hasMessages bool

	// The replays' mu guards the rest.
	ops        []capturedOp
	uncompared int
	// identity is the number of the first collective, if there is one.
	identity uint64
	// seen is the sum of the counts at the last look, and since when it has been that.
	seen  uint64
	since time.Time
	// told is how many replays either ended before the group's failure, or have been reported as spoiled.
	told uint64
}

// counters has the words that a graph and the host share. The device writes the first cache line, and the host the second.
type counters struct {
	begun, ended atomic.Uint64
	// stamped counts the collectives that have been stamped, and spoiled is the first check of stamps to fail.
	stamped atomic.Uint64
	spoiled reportedCheck
	// differs is set if the ranks replay different graphs.
	minima  [2]atomic.Uint64
	differs atomic.Uint32
	_       [44]byte

	allowed atomic.Uint64
	// failed is set once the program has been told of a failure, and stop once the group has been closed.
	failed atomic.Uint64
	stop   atomic.Uint32
	_      [108]byte
}

// anyNumber is the value of allowed that holds back no replay.
const anyNumber = math.MaxUint64

// A capturedOp is what the host has to know of an operation when it is replayed.
type capturedOp struct {
	kind    backends.Kind
	seq     uint64
	peers   []int // of its messages
	timeout time.Duration
	failing func(cause error)
	slot    *slot
	// upTo counts the graph's collectives as far as this operation.
	upTo uint64
}

func (s *graph) words() *counters { return (*counters)(unsafe.Pointer(&s.memory.Bytes[0])) }

func (s *graph) address(offset uintptr) cuda.Pointer { return s.memory.Pointer.Add(int(offset)) }

func (s *graph) append(op capturedOp) {
	if len(s.ops) > 0 {
		op.upTo = s.ops[len(s.ops)-1].upTo
	}
	if op.kind.IsCollective() {
		if op.upTo++; op.upTo == 1 {
			s.identity = op.seq
		}
	}
	s.ops = append(s.ops, op)
}

// beginning returns what precedes an operation in the graph.
func (s *graph) beginning(isFirst bool) ptx.Tally {
	t := ptx.Tally{Count: s.address(unsafe.Offsetof(counters{}.begun))}
	if isFirst {
		t.Allowed = s.address(unsafe.Offsetof(counters{}.allowed))
		t.Stop = s.address(unsafe.Offsetof(counters{}.stop))
	}
	return t
}

// ending returns what follows an operation in the graph. It waits only if the operation has failed, and then overwrites the outputs.
func (s *graph) ending(stop cuda.Pointer, c checks) ptx.Latch {
	return ptx.Latch{
		Word: s.address(unsafe.Offsetof(counters{}.failed)), Stop: stop, Count: s.address(unsafe.Offsetof(counters{}.ended)),
		Checks: c.first, CheckCount: c.count, Report: s.address(unsafe.Offsetof(counters{}.spoiled)),
	}
}

// counts reads ended first, so that it is never above begun.
func (s *graph) counts() (begun, ended uint64) {
	ended = s.words().ended.Load()
	return s.words().begun.Load(), ended
}

// collectivesIn counts the collectives among the first n operations that were replayed.
func (s *graph) collectivesIn(n uint64) (count uint64) {
	length := uint64(len(s.ops))
	if rest := n % length; rest > 0 {
		count = s.ops[rest-1].upTo
	}
	return count + n/length*s.ops[length-1].upTo
}

// steps counts the beginnings and the ends of replayed collectives.
func (s *graph) steps() uint64 {
	begun, ended := s.counts()
	return s.collectivesIn(begun) + s.collectivesIn(ended)
}

// replaysOf returns how many replays have begun, and how many of those have ended.
func (s *graph) replaysOf(begun, ended uint64) (started, finished uint64) {
	length := uint64(len(s.ops))
	return (begun + length - 1) / length, ended / length
}

// opAfter returns the operation that comes when so many have ended.
func (s *graph) opAfter(ended uint64) *capturedOp { return &s.ops[ended%uint64(len(s.ops))] }

// bar makes later replays wait, and reports whether one is under way. The device counts before it looks
// at allowed, and this looks at the counts after it has set that, so no replay escapes both.
func (s *graph) bar() (underWay bool) {
	s.words().allowed.Store(0)
	started, finished := s.replaysOf(s.counts())
	return started > finished
}
