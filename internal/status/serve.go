package status

import (
	"context"
	"encoding/json"
	"log/slog"
	"net"
	"slices"
	"sync"

	"lccl/internal/incarnation"
)

var self = sync.OnceValue(func() *process {
	p := &process{id: incarnation.Self(), askNeighbor: askNeighbor}
	p.askSelf = p.reply
	return p
})

func (p *process) reply(ctx context.Context, q question) answer {
	var body any
	switch {
	case len(q.Route) > 0:
		next := q.Route[0]
		members := p.in(next.Group)
		if q.Route = q.Route[1:]; len(members) == 0 || next.Rank < 0 || next.Rank >= len(members[0].Roster.Processes) {
			return gone()
		}
		return members[0].ask(ctx, next.Rank, q)
	case q.Roster != "":
		members := p.in(q.Roster)
		if len(members) == 0 {
			return gone()
		}
		body = members[0].Roster
	case q.Follow != nil:
		body = p.follow(ctx, *q.Follow)
	default:
		body = p.report(q.Depth)
	}
	encoded, _ := json.Marshal(body) // numbers and strings cannot fail
	return answer{Body: encoded}
}

func (p *process) serve(conn net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.server == nil {
		_ = conn.Close()
		return
	}
	p.server.serve(conn)
}

// Serve takes over a connection from a rank of one of this process's groups, which has proved that it is one. It does not block.
func Serve(conn net.Conn) { self().serve(conn) }

// Join has the process answer for m until [Member.Leave].
func (m *Member) Join() {
	p := self()
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.process, p.members = p, append(slices.Clip(p.members), m); p.server == nil {
		listener, err := listen(p.id)
		if err != nil { // the job can run without it
			slog.Warn("lccl: `lccl status` will not find this process", "error", err)
		}
		p.server = newServer(listener, p.reply)
	}
}

// Leave closes the socket with the last member. It may be called again. An answer that is
// being made may still call m's functions.
func (m *Member) Leave() {
	p := m.process
	p.mu.Lock()
	var idle *server
	if p.members = slices.DeleteFunc(slices.Clone(p.members), func(other *Member) bool { return other == m }); len(p.members) == 0 {
		idle, p.server = p.server, nil
	}
	p.mu.Unlock()
	if idle != nil {
		idle.stop()
	}
}
