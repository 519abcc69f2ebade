package lccl

import (
	"fmt"

	"lccl/backends"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
	"lccl/internal/clock"
	"lccl/internal/ranks"
)

// A lockstep runs collectives among the ranks of one host, over their bus.
//
// An algorithm is a series of turns with a round between each two. In turn t a
// rank uses what was published after turns t-1 and t-2, and drafts what it
// publishes next. All its state is here, so any goroutine can take the next turn.
// The first round carries the fingerprint, and nothing is written to an output
// until every rank's has been compared.
//
// Ranks, roots and counts are the host's own; names maps them to the group's.
type lockstep struct {
	bus    *shm.Member
	health *health
	tuning *tuning
	names  []int
	me, n  int
	cell   int // the most that one rank hands to one other in a round

	op        *backends.Op
	terms     fingerprint
	agreed    fingerprint // the last that all ranks were seen to share
	algorithm func(*lockstep) (more bool, err error)
	turn      int
	home      *shm.Round // the operation's first; see [lockstep.staysHome]
	published bool       // the fast path has published the first round of the next operation
	waiting   bool       // for the others to publish the latest round

	layouts [shm.Rounds]layout // by the index of the round

	// The plan, made by begin. Buffers travel in chunks, through the slots or, if small, the headers.
	chunk, chunks int
	inHeaders     bool
	slotBytes     int // what this rank needs of each of its slots
	// Rank r's part of In is bytes [inParts[r], inParts[r+1]); likewise for Out.
	inParts, outParts []int
	// strides has the distance between the cells of each rank in an exchange.
	strides []int
	notes   [2]uint64 // of this rank's first header, in an exchange

	// symmetric says where memory is, if it is in this rank's share of a symmetric window.
	symmetric func(memory []byte) (rma.Place, bool)
	direct    direct

	mover
	// stripesFor returns how many threads are to share the work of a large operation that starts now.
	stripesFor func() int
}

func newLockstep(bus *shm.Member, health *health, t *tuning, names []int, me int) *lockstep {
	n := len(names)
	return &lockstep{
		bus: bus, health: health, tuning: t, names: names, me: me, n: n, cell: t.cell(n),
		inParts: make([]int, n+1), outParts: make([]int, n+1), strides: make([]int, n),
		mover: mover{sources: make([][]byte, n), factors: make([]float64, n)},
	}
}

// begin plans op, which is to be checked by terms. Counts, if any, are shown in a
// mismatch; they are given only if the host has all the ranks.
func (s *lockstep) begin(op *backends.Op, terms fingerprint, counts []int) error {
	s.op, s.terms, s.turn, s.waiting, s.stripes, s.home = op, terms, 0, false, 1, s.bus.Draft
	// An output that is also the input has just been read.
	s.uncached = op.Out.Size() >= s.tuning.uncached && (op.Kind == backends.Broadcast || op.In != op.Out)
	if max(op.In.Size(), op.Out.Size()) >= s.tuning.helped {
		s.stripes = s.stripesFor()
	}
	for i, count := range counts {
		s.bus.Draft.Tables[s.me][i] = int64(count)
	}
	switch op.Kind {
	case backends.Barrier:
		s.algorithm, s.inHeaders = (*lockstep).barrier, true
	case backends.Broadcast:
		t, size := s.tuning, op.In.Size()
		s.planChunks((*lockstep).broadcast, size, 1, t.chunk(size, t.minBroadcast, min(t.broadcastChunk, s.n*s.cell)))
	case backends.AllGather:
		s.planAllGather()
	case backends.AllReduce, backends.Reduce, backends.ReduceScatter:
		s.planReduction()
	default:
		s.planExchange()
	}
	if s.published {
		s.turn, s.waiting, s.published = 1, true, false
	}
	if s.inHeaders {
		return nil
	}
	if s.chunk*s.chunks >= s.tuning.direct {
		s.offerDirect()
	}
	return s.bus.ReserveSlots(s.slotBytes)
}

// plan is for parts of at most longest bytes, of which a rank publishes `cells` chunks in each round.
func (s *lockstep) plan(algorithm func(*lockstep) (bool, error), longest, cells int) {
	s.planChunks(algorithm, longest, cells, s.tuning.chunk(longest, s.tuning.minChunk, s.cell))
}

func (s *lockstep) planChunks(algorithm func(*lockstep) (bool, error), longest, cells, chunk int) {
	s.algorithm, s.chunk = algorithm, chunk
	s.chunks = max(ceilDiv(longest, s.chunk), 1)
	s.slotBytes = s.chunk * cells
	s.inHeaders = s.slotBytes <= shm.BodySize
}

// cut sets parts to the offsets of each rank's part of b, and returns the longest's size.
func cut(parts []int, b backends.Buffer, counts []int) (longest int) {
	n, width := len(parts)-1, b.DType().Size()
	even := b.Size() / n
	for r := range n {
		size := even
		if counts != nil {
			size = counts[r] * width
		}
		parts[r+1] = parts[r] + size
		longest = max(longest, size)
	}
	return longest
}

// piece returns where chunk c of the bytes [from, to) starts, and its size, which may be 0.
func (s *lockstep) piece(from, to, c int) (offset, size int) {
	offset = min(from+c*s.chunk, to)
	return offset, min(s.chunk, to-offset)
}

// area returns the memory in which rank's payload is published in round.
func (s *lockstep) area(round *shm.Round, rank int) []byte {
	if s.inHeaders {
		return round.Headers[rank].Body[:]
	}
	return round.Slots[rank]
}

// turnsPerLook is how many turns may pass without a look at the clock.
const turnsPerLook = 16

func (s *lockstep) advance(p *spin.Patience) (bool, error) {
	for turns := 1; ; turns++ {
		if s.waiting {
			arrived, err := s.await(p)
			if r := s.bus.Laggard; r >= 0 && (s.turn == 1 || !arrived) {
				s.op.Laggard = s.names[r] + 1
			}
			if !arrived {
				return err != nil, err
			}
			s.waiting = false
			if s.turn == 1 {
				if err := s.compare(); err != nil {
					return true, err
				}
			}
		}
		more, err := s.algorithm(s)
		if len(s.tasks) > 0 {
			s.finish()
		}
		if !more {
			return true, err
		}
		if s.turn == 0 {
			s.bus.Open(s.terms.onBus())
		} else {
			s.bus.Publish()
		}
		s.turn++
		s.waiting = true
		if p.None() && turns == 2 || turns%turnsPerLook == 0 && p.Left(clock.Now()) <= 0 {
			err := s.health.err()
			return err != nil, err
		}
	}
}

// await waits until the latest round is complete, patience runs out, or it never can be.
func (s *lockstep) await(p *spin.Patience) (bool, error) {
	if s.bus.Complete() || s.bus.Poll(p) {
		return true, nil
	}
	for {
		// Trouble is looked for first but reported last: a rank may publish, then leave or die.
		now := clock.Now()
		trouble := s.health.probe(now)
		if trouble == nil {
			trouble = s.deserter()
		}
		if s.bus.Complete() {
			return true, nil
		}
		left := p.Left(now)
		if trouble != nil || left <= 0 {
			return false, trouble
		}
		s.bus.Sleep(min(left, probeEvery))
	}
}

// deserter returns an error if a rank has left without publishing the latest round.
func (s *lockstep) deserter() error {
	for r, name := range s.names {
		if s.bus.Left(r) && !s.bus.Published(r) {
			return leftEarly(name, s.terms.name(s.op.Seq))
		}
	}
	return nil
}

func leftEarly(rank int, operation string) error {
	return backends.Faultf(backends.ErrPeerLost, []int{rank},
		"rank %d exited or destroyed the group before it finished %s", rank, operation)
}

func (s *lockstep) compare() error {
	if !s.bus.Alike() {
		return disagreement(s.claims(), s.op.Seq, s.health.size)
	}
	s.agreed = s.terms
	return nil
}

func (f fingerprint) onBus() shm.Fingerprint {
	return shm.Fingerprint{Seq: f.seq, Call: f.call, Count: f.count, Shape: f.shape}
}

func fromBus(f shm.Fingerprint) fingerprint { return fingerprint{f.Seq, f.Call, f.Count, f.Shape} }

func (s *lockstep) claims() []claim {
	claims := make([]claim, s.n)
	for r, header := range s.bus.Latest.Headers {
		claims[r] = claim{rank: s.names[r], fingerprint: fromBus(header.Fingerprint())}
		if s.n == s.health.size {
			claims[r].counts = s.bus.Latest.Tables[r][:s.n]
		}
	}
	return claims
}

// awaited says which ranks have not published the latest round, and how far each has come.
func (s *lockstep) awaited() (late []int, description string) {
	for r, name := range s.names {
		if !s.bus.Published(r) {
			late = append(late, name)
		}
	}
	return late, fmt.Sprintf("%s (%s)", ranks.List(late), s.progress())
}

// lastReached describes a rank by its headers. It may run beside a collective, whose state it leaves alone.
func (s *lockstep) lastReached(rank int) string {
	var last progress
	for _, header := range s.bus.HeadersOf(rank) {
		if f := fromBus(header.Fingerprint()); uint64(f.seq) > last.Seq {
			last = progress{Seq: uint64(f.seq), Last: f.name(uint64(f.seq))}
		}
	}
	return last.note()
}

// progress describes the ranks that are late, which lockstep keeps exactly one round behind.
func (s *lockstep) progress() string {
	switch {
	case s.turn > 1 || s.agreed.kind() != 0 && s.agreed.seq == s.terms.seq:
		return "stalled in " + s.terms.name(s.op.Seq)
	case s.agreed.seq == 0:
		return "no collective started yet"
	default:
		return "last reached " + s.agreed.name(s.op.Seq)
	}
}
