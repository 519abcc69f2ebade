package queue

import (
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/internal/fastpath"
	"lccl/internal/queue/control"
	"lccl/internal/recorder"
	"lccl/internal/status"
)

// Config is what a queue needs to know of its group.
type Config struct {
	Name string
	// Identity is the same on all the group's ranks, and in no other group.
	Identity    string
	GlobalRanks []int
	// Processes has that of each rank.
	Processes []backends.Incarnation
	// Timeout holds the group's, as a time.Duration.
	Timeout *atomic.Int64
	// Traced puts the queue into the flight recorder's dumps and `lccl status`. Its failure causes a dump, if there is a TraceDirectory.
	Traced         bool
	TraceDirectory string

	// Describe returns the program's error for an operation that has failed with cause.
	Describe func(group, op string, seq uint64, cause error) error
	// Result returns the value of an operation that has ended in the background.
	Result func(*backends.Op) any
	// Died is told of ranks whose death has failed the group.
	Died func(ranks []int)
}

// A Queue runs one communicator's operations.
type Queue struct {
	config     Config
	comm       backends.Communicator
	rank, size int
	// parent is the host's queue, if this is a GPU's. The two fail together.
	parent *Queue
	// member answers for the queue, if it is traced.
	member *status.Member

	background background

	fastPath      fastpath.Path // nil if there is none
	fastPathLimit int

	mu       sync.Mutex
	changed  sync.Cond // pending has dropped while draining
	order    fifo      // of the collectives on the host
	spare    *Task     // for the next synchronous call
	issued   uint64    // collectives accepted
	numbered uint64    // collectives started; whoever has taken order may count its task without mu
	pending  int       // operations accepted that have not ended
	// waits has those of them that are receives, or waits for a signal.
	waits     map[*Task]awaitedMessage
	refusal   error // why no more are accepted
	draining  bool
	unseen    unseen
	departure departure
	recorder  recorder.Recorder
	onFailure []func(error)
	devices   []*Queue // only appended to
	launches
	messages    parkedMessages
	rewindCheck control.RewindCheck // belongs to whoever has taken order

	leaving atomic.Bool // Depart has been called; it is set under mu
	dumped  sync.Once
}

// background has what a queue's goroutines and timers run. The code that decides when they are needed knows no more of them.
type background struct {
	serve        func(*fifo)
	moveMessages func()
	reportStuck  func(*Place)
}

// root returns the queue of the host.
func (q *Queue) root() *Queue {
	if q.parent != nil {
		return q.parent
	}
	return q
}

func (q *Queue) timeout() time.Duration { return time.Duration(q.config.Timeout.Load()) }

// Describe returns the program's error for an operation of this queue. Seq is 0 if it has no number.
func (q *Queue) Describe(op string, seq uint64, cause error) error {
	return q.config.Describe(q.config.Name, op, seq, cause)
}

// Issued returns how many collectives have been accepted.
func (q *Queue) Issued() uint64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.issued
}

// Holding runs f as if it were a pending operation, so that the communicator is not closed under it.
func (q *Queue) Holding(f func() error) error {
	q.mu.Lock()
	if q.refusal != nil {
		defer q.mu.Unlock()
		return q.refusal
	}
	q.pending++
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.ended()
	}()
	return f()
}

// ended counts one operation less as pending. The caller holds mu.
func (q *Queue) ended() {
	if q.pending--; q.draining {
		q.changed.Broadcast()
	}
	q.noteProgress()
}

// drain waits until no operation is pending.
func (q *Queue) drain() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.draining = true; q.pending > 0 || q.messages.moving; {
		q.changed.Wait()
	}
}

// noteProgress wakes Close. The caller holds q's mu, though q may be a GPU's.
func (q *Queue) noteProgress() {
	if root := q.root(); root.leaving.Load() {
		select {
		case root.departure.progress <- struct{}{}:
		default:
		}
	}
}
