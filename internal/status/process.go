package status

import (
	"context"
	"net"
	"slices"
	"sync"

	"lccl/backends"
	"lccl/internal/trace"
)

// A Member is one rank of a group, in this process. Its fields do not change once it has joined.
type Member struct {
	// GroupID is that of its dumps.
	GroupID string
	Group   string
	Rank    int
	Roster  Roster
	// Dump returns its record, with as many of the latest operations as depth, and any unfinished ones.
	Dump func(depth int) trace.Dump
	// Counters returns all but the links.
	Counters func() Counters
	// Network is nil if all ranks are on this host.
	Network Network
	// SharesNetwork is set if that is another member's, which then reports the links.
	SharesNetwork bool

	process *process
}

// A Network is a communicator's way to its ranks on other hosts. Any goroutine may call it, even after it is closed.
type Network interface {
	// CallForStatus returns a connection whose other end rank's process hands to [Serve], or else why there is none.
	CallForStatus(ctx context.Context, rank int) (net.Conn, *trace.Silence)
	// Links returns the figures for each rank that this one has links to.
	Links() []Link
}

// A process answers for its members.
type process struct {
	id backends.Incarnation
	// askSelf and askNeighbor reach this process, and another of its host.
	askSelf     func(context.Context, question) answer
	askNeighbor func(context.Context, backends.Incarnation, question) answer

	mu      sync.Mutex
	members []*Member // in the order joined; replaced, and never changed
	server  *server   // nil while there are none
}

func (p *process) all() []*Member {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.members
}

// in returns the members that are of one group. There are several if its ranks are threads.
func (p *process) in(groupID string) []*Member {
	return slices.DeleteFunc(slices.Clone(p.all()), func(m *Member) bool { return m.GroupID != groupID })
}

func (p *process) report(depth int) (r report) {
	for _, m := range p.all() {
		e := entry{m.Dump(depth), m.counters()}
		e.Dump.GlobalRanks = nil
		r = append(r, e)
	}
	return r
}

// ask puts q to the process of one of the group's ranks.
func (m *Member) ask(ctx context.Context, rank int, q question) answer {
	switch id := m.Roster.Processes[rank]; {
	case id == m.process.id:
		return m.process.askSelf(ctx, q)
	case m.Network == nil || m.Roster.Hosts[rank] == m.Roster.Hosts[m.Rank]:
		return m.process.askNeighbor(ctx, id, q)
	}
	conn, silence := m.Network.CallForStatus(ctx, rank)
	if silence != nil {
		return answer{Silence: silence}
	}
	return exchange(ctx, conn, q)
}
