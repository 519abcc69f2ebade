package gpu

import (
	"errors"
	"sync"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// allRanks is the key of the link that joins the whole group.
const allRanks = -1

// A link joins all ranks, or a pair for their messages. Its operations are launched
// in the order started, and but for those on windows, they run in that order too.
type link struct {
	key     int
	members []int // the group's number for each of its ranks

	// The communicator's mu guards these.
	slots [2]*slot // for the policy's first and second provider
	// The last operation closes these once it is launched, and once it has been compared.
	launched, compared chan struct{}

	// comparer checks the ranks' collectives. It is set before the first slot is ready.
	comparer Host
	// checker is set by then too, if there are other ranks. A pair has one only for a [Spoiler].
	checker *checker

	// The operation whose turn it is to be launched owns these.
	tail       *mark // the end of the last operation
	tailStream cuda.Stream
}

// A slot holds an engine, from when it begins to connect.
type slot struct {
	// ready is closed, under the communicator's mu, once the rest is set.
	ready       chan struct{}
	err         error
	provider    Provider
	description string
	kernels     *ptx.Kernels

	// mu lets the engine be taken from operations that have failed, but not yet noticed.
	mu     sync.RWMutex
	engine Engine
	// polling is set while pollInBackground is at work.
	polling atomic.Bool
}

func isClosed(signal chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return signal == nil
	}
}

// isConnected is false for a nil slot.
func (s *slot) isConnected() bool { return s != nil && isClosed(s.ready) && s.err == nil }

// use calls f with the engine of a slot that is ready.
func (s *slot) use(f func(Engine) error) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.engine == nil {
		return backends.ErrClosed
	}
	return f(s.engine)
}

// peek returns the engine of a slot that is ready, or nil. It may be closed at any time, so it is only for asking.
func (s *slot) peek() Engine {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.engine
}

// take empties a slot that is ready.
func (s *slot) take() Engine {
	s.mu.Lock()
	defer s.mu.Unlock()
	engine := s.engine
	s.engine = nil
	return engine
}

// abort is for a caller that holds the communicator's mu. An engine that is still connecting is aborted when it is ready.
func (l *link) abort(cause error) {
	if l.comparer != nil {
		l.comparer.Abort(cause)
	}
	if l.checker != nil {
		l.checker.host.Abort(l.inOwnTerms(cause))
	}
	for _, s := range l.slots {
		if s != nil && isClosed(s.ready) {
			l.abortEngine(s, cause)
		}
	}
}

// inOwnTerms leaves out of a pair's cause the ranks, which it cannot name.
func (l *link) inOwnTerms(cause error) error {
	if fault, ok := errors.AsType[*backends.Fault](cause); ok && l.key != allRanks {
		return &backends.Fault{Class: fault.Class, Detail: fault.Detail}
	}
	return cause
}

func (l *link) abortEngine(s *slot, cause error) {
	_ = s.use(func(e Engine) error { // one that is not there needs no abort
		e.Abort(l.inOwnTerms(cause))
		return nil
	})
}

// inGroupsTerms renumbers the ranks that an engine's error blames.
func (l *link) inGroupsTerms(err error) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if !ok || l.key == allRanks {
		return err
	}
	var blamed []int
	for _, r := range fault.Ranks {
		blamed = append(blamed, l.members[r])
	}
	return backends.Faultf(fault.Class, blamed, "between rank %d and rank %d, numbered 0 and 1 here: %s",
		l.members[0], l.members[1], fault.Detail)
}
