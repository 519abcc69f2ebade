package status

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/trace"
)

const perHost = 8

// A simulation is a job whose processes call each other through pipes. It has a group for the world, and one for each host.
// All but the last rank have waited for a minute in the world's second barrier.
type simulation struct {
	processes []*process
	// A stopped process takes calls, and never reads them.
	stopped      int
	calls, bytes atomic.Int64
}

func newSimulation(size, stopped int) *simulation {
	s := &simulation{stopped: stopped}
	var world Roster
	for rank := range size {
		p := &process{id: backends.Incarnation(rank + 1), askNeighbor: s.askNeighbor}
		p.askSelf = p.reply
		p.server = newServer(nil, p.reply)
		s.processes = append(s.processes, p)
		world.Processes, world.Hosts, world.GlobalRanks = append(world.Processes, p.id), append(world.Hosts, rank/perHost), append(world.GlobalRanks, rank)
	}
	now := time.Now().UnixNano()
	for rank, p := range s.processes {
		first := rank / perHost * perHost
		host := Roster{world.Processes[first : first+perHost], make([]int, perHost), world.GlobalRanks[first : first+perHost]}
		operations := []trace.Operation{
			{Seq: 2, Name: "barrier", State: trace.Running, IssuedNs: now - 60e9},
			{Seq: 1, Name: "barrier", State: trace.Done, IssuedNs: now - 62e9, EndedNs: now - 61e9},
		}
		join := func(name string, own int, roster Roster, operations []trace.Operation) {
			p.members = append(p.members, &Member{
				GroupID: name, Rank: own, Roster: roster, Network: s, process: p, Counters: func() Counters { return Counters{} },
				Dump: func(int) trace.Dump {
					return trace.Dump{
						GroupID: name, Group: name, Rank: own, Size: len(roster.Hosts), GlobalRanks: roster.GlobalRanks,
						Host: fmt.Sprint("host", rank/perHost), PID: rank + 1, WrittenNs: now, Operations: append([]trace.Operation{}, operations...),
					}
				},
			})
		}
		join("world", rank, world, operations[(rank+1)/size:])
		join(fmt.Sprint("host", rank/perHost), rank-first, host, operations[1:])
	}
	return s
}

type countedConn struct {
	net.Conn
	bytes *atomic.Int64
}

func (c countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.bytes.Add(int64(n))
	return n, err
}

func (s *simulation) CallForStatus(_ context.Context, rank int) (net.Conn, *trace.Silence) {
	s.calls.Add(1)
	time.Sleep(10 * time.Millisecond)
	ours, theirs := net.Pipe()
	if rank != s.stopped {
		s.processes[rank].serve(countedConn{theirs, &s.bytes})
	}
	return countedConn{ours, &s.bytes}, nil
}

func (s *simulation) Links() []Link { return nil }

func (s *simulation) askNeighbor(ctx context.Context, id backends.Incarnation, q question) answer {
	conn, _ := s.CallForStatus(ctx, int(id)-1)
	return exchange(ctx, conn, q)
}

// survey asks from the first host.
func (s *simulation) survey() []Job {
	g := gathering{local: map[backends.Incarnation]func(context.Context, question) answer{}}
	for _, p := range s.processes[:perHost] {
		g.local[p.id] = func(ctx context.Context, q question) answer { return s.askNeighbor(ctx, p.id, q) }
	}
	g.gather([]backends.Incarnation{1})
	for _, p := range s.processes {
		p.server.stop()
	}
	return g.jobs()
}

func TestTheWorkGrowsNoFasterThanTheRanks(t *testing.T) {
	for _, size := range []int{64, 256, 1024} {
		synctest.Test(t, func(t *testing.T) {
			s, began := newSimulation(size, -1), time.Now()
			jobs := s.survey()
			require.Len(t, jobs, 1)
			assert.Equal(t, fmt.Sprintf(`Rank %d has not come to barrier #2 in group "world".`, size-1), jobs[0].Cause)
			assert.Len(t, jobs[0].Groups, 1+size/perHost)
			// A question for each rank and each group, which takes two calls if it is passed on.
			assert.LessOrEqual(t, s.calls.Load(), int64(2*(size+1+size/perHost)))
			assert.Less(t, s.bytes.Load(), int64(2000*size))
			t.Logf("%d ranks: %d calls, %d bytes, %v", size, s.calls.Load(), s.bytes.Load(), time.Since(began))
			assert.Contains(t, (&Report{Jobs: jobs}).Text(), fmt.Sprintf("%d more ranks like these", size-maxAlike-1))
		})
	}
}

func TestASilentRankHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now() // by the virtual clock
		jobs := newSimulation(16, 15).survey()
		assert.Less(t, time.Since(began), 1500*time.Millisecond)
		assert.Equal(t, `Rank 15 does not answer, and holds up barrier #2 in group "world".`, jobs[0].Cause)
	})
}

// FuzzQuestion gives a process any question.
func FuzzQuestion(f *testing.F) {
	f.Add(`{"Depth":-1,"Route":[{"Group":"world","Rank":3},{"Group":"host0","Rank":8}]}`)
	f.Add(`{"Roster":"world"}`)
	f.Add(`{"Follow":{"From":{"Group":"world","Rank":0},"Seen":[{"Process":1}]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		var q question
		if json.Unmarshal([]byte(text), &q) != nil {
			return
		}
		synctest.Test(t, func(t *testing.T) {
			s := newSimulation(perHost, -1)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			a := s.processes[0].reply(ctx, q)
			assert.NotEqual(t, a.Body == nil, a.Silence == nil)
			for _, p := range s.processes {
				p.server.stop()
			}
		})
	})
}

// FuzzAnswers gives a survey any report and any roster.
func FuzzAnswers(f *testing.F) {
	f.Add(`[{"Dump":{"group_id":"g","group":"\u001b","size":2,"written_ns":9000000000,"operations":[{"name":"recv","peer":1,"state":"running","issued_ns":1}]},`+
		`"Counters":{"operations":{"\n":{"count":1}},"links":[{"peer":1}]}}]`, `{"Processes":[1,2],"Hosts":[0,1],"GlobalRanks":[4,5]}`)
	f.Add(`[{"Dump":{"group_id":"g","size":1,"rank":1}}]`, `{"Processes":[1]}`)
	f.Fuzz(func(t *testing.T, entries, roster string) {
		g := gathering{local: map[backends.Incarnation]func(context.Context, question) answer{
			1: func(_ context.Context, q question) answer {
				if q.Roster != "" {
					return answer{Body: []byte(roster)}
				}
				return answer{Body: []byte(entries)}
			},
		}}
		g.gather([]backends.Incarnation{1})
		r := Report{Jobs: g.jobs()}
		assert.NotContains(t, r.Text()+r.JSON()+r.Prometheus(), "\x1b")
	})
}
