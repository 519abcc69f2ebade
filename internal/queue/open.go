package queue

import (
	"crypto/sha256"
	"fmt"

	"lccl/backends"
	"lccl/internal/fastpath"
	"lccl/internal/recorder"
	"lccl/internal/status"
)

// New returns the queue of a communicator for host memory. It ends with [Queue.Depart].
func New(comm backends.Communicator, config Config) *Queue { return newQueue(comm, config, nil) }

func newQueue(comm backends.Communicator, config Config, parent *Queue) *Queue {
	q := &Queue{
		config: config, comm: comm, rank: comm.Rank(), size: comm.Size(), parent: parent,
		waits: map[*Task]awaitedMessage{}, recorder: recorder.New(),
	}
	q.changed.L, q.order.queue = &q.mu, q
	q.background = background{serve: (*fifo).serve, moveMessages: q.moveMessages, reportStuck: q.reportStuck}
	if provider, ok := comm.(fastpath.Provider); ok {
		q.fastPath = provider.FastPath()
		q.fastPathLimit = q.fastPath.Limit()
	}
	if mover, ok := comm.(messageMover); ok {
		q.messages = parkedMessages{mover: mover, parked: map[*Task]struct{}{}}
	}
	if config.Traced {
		q.register()
	}
	return q
}

// A placed communicator knows which of its ranks share a host. Any other has all on this one.
type placed interface {
	Whereabouts(rank int) (host int, process backends.Incarnation)
}

// register puts q into the dumps, and lets `lccl status` and other ranks ask about it.
// A GPU's queue is reached through its parent's communicator.
func (q *Queue) register() {
	comm := q.root().comm
	q.member = &status.Member{
		GroupID: fmt.Sprintf("%.8x", sha256.Sum256([]byte(q.config.Identity))), Group: q.config.Name, Rank: q.rank,
		Roster: status.Roster{Processes: q.config.Processes, Hosts: make([]int, q.size)},
		Dump:   q.dump, Counters: q.counters, SharesNetwork: q.parent != nil,
	}
	q.member.Network, _ = comm.(status.Network)
	if p, ok := comm.(placed); ok {
		for r := range q.size {
			q.member.Roster.Hosts[r], _ = p.Whereabouts(r)
		}
	}
	for r, global := range q.config.GlobalRanks {
		if r != global {
			q.member.Roster.GlobalRanks = q.config.GlobalRanks
		}
	}
	q.member.Join()
	open.Lock()
	defer open.Unlock()
	open.groups[q] = new(lastDump)
}

func (q *Queue) counters() status.Counters {
	q.mu.Lock()
	defer q.mu.Unlock()
	return status.Counters{Operations: q.recorder.Totals(), Waiting: q.recorder.Waited()}
}

func (q *Queue) unregister() {
	if q.member != nil {
		q.member.Leave()
	}
	open.Lock()
	defer open.Unlock()
	delete(open.groups, q)
}
