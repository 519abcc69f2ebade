package intrahost

import (
	"fmt"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/tuning"
	"lccl/internal/clock"
	"lccl/internal/laggard"
	"lccl/internal/ranks"
)

// A Lockstep runs collectives among the ranks of one host, over their bus.
//
// An algorithm is a series of turns with a round between each two. In turn t a
// rank uses what was published after turns t-1 and t-2, and drafts what it
// publishes next. All its state is here, so any goroutine can take the next turn.
// The first round carries the fingerprint, and nothing is written to an output
// until every rank's has been compared.
//
// Ranks, roots and counts are the host's own; names maps them to the group's.
type Lockstep struct {
	// Marks are flags in which ranks may differ. If all set some before Begin, each then learns those that any has set.
	Marks uint8

	config Config
	member *shm.Member
	bus    *shm.Bus
	health *membership.Health
	tuning *tuning.Table
	names  []int
	me, n  int
	size   int // of the whole group
	cell   int // the most that one rank hands to one other in a round

	op        *backends.Op
	terms     fingerprint.Fingerprint
	agreed    fingerprint.Fingerprint // the last that all ranks were seen to share
	algorithm func(*Lockstep) (more bool, err error)
	turn      int
	home      *shm.Round // the operation's first; see [Lockstep.staysHome]
	published bool       // the fast path has published the first round of the next operation
	waiting   bool       // for the others to publish the latest round

	layouts [shm.Arrangements]layout // by the index of the round

	// The plan, made by Begin. Buffers travel in chunks, through the slots or, if small, the headers.
	chunk, chunks int
	inHeaders     bool
	slotBytes     int // what this rank needs of each of its slots
	// Rank r's part of In is bytes [inParts[r], inParts[r+1]); likewise for Out.
	inParts, outParts []int
	// strides has the distance between the cells of each rank in an exchange.
	strides []int
	notes   [2]uint64 // of this rank's first header, in an exchange

	direct direct
	mover
}

// Config is what a Lockstep is made of.
type Config struct {
	Bus       *shm.Member
	Health    *membership.Health
	Tuning    *tuning.Table
	Placement *topology.Placement
	Rank      int
	// Helpers is the most threads that it may borrow for a large operation.
	Helpers int
	// Symmetric says where memory is, if it is in this rank's share of a symmetric window.
	Symmetric func(memory []byte) (rma.Place, bool)
}

// New returns the Lockstep of one rank. It must be closed.
func New(c Config) *Lockstep {
	names := c.Placement.Neighbors(c.Rank)
	n := len(names)
	return &Lockstep{
		config: c, member: c.Bus, bus: &c.Bus.Bus,
		health: c.Health, tuning: c.Tuning, names: names, me: c.Placement.Local[c.Rank], n: n, cell: c.Tuning.Cell(n),
		size: c.Placement.Size(), inParts: make([]int, n+1), outParts: make([]int, n+1), strides: make([]int, n),
		mover: mover{sources: make([][]byte, n), factors: make([]float64, n)},
	}
}

// OnBus returns a Lockstep like s on another of the host's buses, whose collectives do not wait for those of s.
func (s *Lockstep) OnBus(number int) (*Lockstep, error) {
	bus, err := s.member.OpenBus(number)
	if err != nil {
		return nil, err
	}
	other := New(s.config)
	other.bus = bus
	return other, nil
}

// turnsPerLook is how many turns may pass without a look at the clock.
const turnsPerLook = 16

// Run works on the collective that was begun until it ends, or p runs out. Unlike Advance, it does not record a failure.
func (s *Lockstep) Run(p *spin.Patience) (bool, error) {
	for turns := 1; ; turns++ {
		if s.waiting {
			arrived, err := s.await(p)
			if r := s.bus.Laggard; r >= 0 && (s.turn == 1 || !arrived) {
				*laggard.Of(s.op) = s.names[r] + 1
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
			s.bus.Open(shm.Fingerprint(s.terms))
		} else {
			s.bus.Publish()
		}
		s.turn++
		s.waiting = true
		if p.None() && turns == 2 || turns%turnsPerLook == 0 && p.Left(clock.Now()) <= 0 {
			err := s.health.Err()
			return err != nil, err
		}
	}
}

// Ready reports whether Run could go on without waiting.
func (s *Lockstep) Ready() bool { return !s.waiting || s.bus.Complete() }

// Sleep waits for at most d, until it is Ready, or something else has happened on the host.
func (s *Lockstep) Sleep(d time.Duration) { s.bus.Sleep(d) }

// await waits until the latest round is complete, patience runs out, or it never can be.
func (s *Lockstep) await(p *spin.Patience) (bool, error) {
	if s.bus.Complete() || s.bus.Poll(p) {
		return true, nil
	}
	for {
		// Trouble is looked for first but reported last: a rank may publish, then leave or die.
		now := clock.Now()
		trouble := s.health.Probe(now)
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
		s.bus.Sleep(min(left, membership.ProbeEvery))
	}
}

// deserter returns an error if a rank has left without publishing the latest round.
func (s *Lockstep) deserter() error {
	for r, name := range s.names {
		if s.member.Left(r) && !s.bus.Published(r) {
			return membership.LeftEarly(name, s.terms.Name(s.op.Seq))
		}
	}
	return nil
}

func (s *Lockstep) compare() error {
	if !s.bus.Alike() {
		return fingerprint.Disagreement(s.claims(), s.op.Seq, s.size)
	}
	if s.agreed = s.terms; s.Marks != 0 {
		for _, table := range s.bus.Latest.Tables {
			s.Marks |= uint8(table[2*s.n])
		}
	}
	return nil
}

func (s *Lockstep) claims() []fingerprint.Claim {
	claims := make([]fingerprint.Claim, s.n)
	for r, header := range s.bus.Latest.Headers {
		claims[r] = fingerprint.Claim{Rank: s.names[r], Fingerprint: fingerprint.Fingerprint(header.Fingerprint())}
		if s.n == s.size {
			claims[r].Counts = s.bus.Latest.Tables[r][:s.n]
		}
	}
	return claims
}

// Awaited says which ranks have not published the latest round, and how far each has come.
func (s *Lockstep) Awaited() (late []int, description string) {
	for r, name := range s.names {
		if !s.bus.Published(r) {
			late = append(late, name)
		}
	}
	return late, fmt.Sprintf("%s (%s)", ranks.List(late), s.progress())
}

// LastReached describes a rank by its headers. It may run beside a collective, whose state it leaves alone.
func (s *Lockstep) LastReached(rank int) string {
	var last fingerprint.Fingerprint
	for _, header := range s.bus.HeadersOf(rank) {
		if f := fingerprint.Fingerprint(header.Fingerprint()); f.Seq > last.Seq {
			last = f
		}
	}
	if last.Seq == 0 {
		return membership.LastReached("")
	}
	return membership.LastReached(last.Name(uint64(last.Seq)))
}

// progress describes the ranks that are late, which lockstep keeps exactly one round behind.
func (s *Lockstep) progress() string {
	switch {
	case s.turn > 1 || s.agreed.Kind() != 0 && s.agreed.Seq == s.terms.Seq:
		return "stalled in " + s.terms.Name(s.op.Seq)
	case s.agreed.Seq == 0:
		return membership.LastReached("")
	default:
		return membership.LastReached(s.agreed.Name(s.op.Seq))
	}
}

// Advance implements [backends.Execution], for a collective whose ranks are all on this host.
func (s *Lockstep) Advance(patience time.Duration) (bool, error) {
	p := spin.For(patience, s.op.Unattended)
	done, err := s.Run(&p)
	if err != nil {
		err = s.health.Fail(err)
	}
	return done, err
}

// Hold implements [backends.Holder]. Nothing is written before the fingerprints are compared, or outside Advance.
func (s *Lockstep) Hold() bool { return s.turn == 0 || s.turn == 1 && s.waiting }

// Release implements [backends.Holder].
func (s *Lockstep) Release() {}
