package shm

import (
	"sync/atomic"
	"time"
	"unsafe"

	"lccl/backends/lccl/internal/pace"
)

// BodySize is the payload that fits in a Card.
const BodySize = 208

// A Card is the small part of what a rank publishes. Its flag, the words that
// describe the operation and the first bytes of Body share a cache line.
type Card struct {
	flag atomic.Uint32 // the number of the round
	// The fingerprint.
	Seq                uint32
	Call, Count, Shape uint64
	Notes              [2]uint64
	Body               [BodySize]byte
}

// A Fingerprint is what the cards of an operation's first round must have in common.
type Fingerprint struct {
	Seq                uint32
	Call, Count, Shape uint64
}

// Fingerprint returns the card's.
func (c *Card) Fingerprint() Fingerprint { return Fingerprint{c.Seq, c.Call, c.Count, c.Shape} }

func (c *Card) has(f *Fingerprint) bool {
	return c.Seq == f.Seq && c.Call == f.Call && c.Count == f.Count && c.Shape == f.Shape
}

// Memory returns the card as far as it is used for a payload of size bytes.
func (c *Card) Memory(size int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c))[:int(unsafe.Offsetof(c.Body))+size]
}

// A Round has a Card, a table of two counts for each rank, and a slot, for each rank.
type Round struct {
	Index  int // below Rounds
	Cards  []*Card
	Tables [][]int64
	Slots  [][]byte
}

// A Bus moves a host's ranks through numbered rounds, in lockstep: each fills
// in its share of Draft, publishes it, and waits until all have.
//
// The memory of round n is used again for round n+3. A rank starts on that only
// when all have published n+2, so until it publishes n+2 a rank may use what
// anyone put in round n. Hence, between an Await and the next Publish, both
// Latest and Previous are safe, and an operation needs no closing barrier. One that uses
// a round's memory for longer must not end while that is Draft and another rank may be using it.
//
// A rank should not read what it has published. A line that another core has read may
// have moved there, and fetching it back would double the time of a small operation.
//
// One goroutine at a time uses a Bus.
type Bus struct {
	// Draft is to be published next; Latest was published last, and Previous before it.
	Draft, Latest, Previous *Round
	// Laggard is the last rank that was seen not to have published Latest, or -1.
	Laggard int
	// Terms is what this rank gave to Open last.
	Terms Fingerprint

	member   *Member
	all      *[Rounds]Round
	tally    *tally // nil on a small host
	number   uint32 // Latest's
	seen     int    // ranks below this are known to have published Latest
	reserved int    // bytes at the start of each of this rank's slots
}

func newBus(m *Member) Bus {
	s := m.segment
	var all [Rounds]Round
	for i := range all {
		all[i].Index = i
		for rank := range s.Ranks {
			card := s.cards + (rank*Rounds+i)*s.cardSize
			table := at[int64](s.memory, card+int(unsafe.Sizeof(Card{})))
			all[i].Cards = append(all[i].Cards, at[Card](s.memory, card))
			all[i].Tables = append(all[i].Tables, unsafe.Slice(table, 2*s.Ranks))
			all[i].Slots = append(all[i].Slots, s.memory[s.lanes+rank*s.laneSize+i*s.SlotSize:][:s.SlotSize:s.SlotSize])
		}
	}
	return Bus{Draft: &all[0], Previous: &all[1], Latest: &all[2], member: m, all: &all, tally: s.tally(m.rank), seen: s.Ranks}
}

// CardsOf returns rank's card of each round, which rank may be writing. Any goroutine may call it.
func (b *Bus) CardsOf(rank int) (cards [Rounds]*Card) {
	for i := range cards {
		cards[i] = b.all[i].Cards[rank]
	}
	return cards
}

// ReserveSlots must succeed before the first size bytes of this rank's slots are
// written to. The owner allocates, so the memory is on its NUMA node.
func (b *Bus) ReserveSlots(size int) error {
	if size <= b.reserved {
		return nil
	}
	return b.reserveMore(size)
}

func (b *Bus) reserveMore(size int) error {
	s := b.member.segment
	size = min(max(size, 2*b.reserved), s.SlotSize)
	for round := range Rounds {
		if err := s.reserve(s.lanes+b.member.rank*s.laneSize+round*s.SlotSize, size); err != nil {
			return err
		}
	}
	b.reserved = size
	return nil
}

// Open is Publish for the first round of an operation, as it is on all ranks.
func (b *Bus) Open(terms Fingerprint) {
	card := b.Draft.Cards[b.member.rank]
	b.Terms = terms
	card.Seq, card.Call, card.Count, card.Shape = terms.Seq, terms.Call, terms.Count, terms.Shape
	b.publish(&b.Terms)
}

// Publish makes Draft the Latest round.
func (b *Bus) Publish() { b.publish(nil) }

func (b *Bus) publish(terms *Fingerprint) {
	m := b.member
	b.Draft, b.Latest, b.Previous = b.Previous, b.Draft, b.Latest
	b.number++
	b.seen, b.Laggard = 0, -1
	if b.tally != nil { // before the flag, so that a rank which stops in between is seen to be late
		b.tally.arrive(m.rank, b.number, b.Latest.Cards, terms)
	}
	b.Latest.Cards[m.rank].flag.Store(b.number)
	// Only the last to arrive wakes the sleepers, so a round costs one system
	// call however many they are. Atomics are sequentially consistent: whoever
	// stores the last flag sees all flags, and either sees a sleeper's count or
	// is seen by that sleeper's last look.
	if m.control.sleepers.Load() != 0 && b.Complete() {
		m.wakeRound()
	}
}

// Published reports whether rank has published the Latest round.
func (b *Bus) Published(rank int) bool {
	return rank == b.member.rank || b.Latest.Cards[rank].flag.Load() == b.number
}

// Complete reports whether all ranks have published the Latest round.
func (b *Bus) Complete() bool {
	if b.tally == nil {
		return b.allFlagged()
	}
	outcome := b.tally.outcome.Load()
	if uint32(outcome>>32) != b.number {
		return false
	}
	if b.Laggard = int(outcome%MaxRanks) % len(b.Latest.Cards); b.Laggard == b.member.rank {
		b.Laggard = -1
	}
	return true
}

func (b *Bus) allFlagged() bool {
	for b.seen < len(b.Latest.Cards) {
		if !b.Published(b.seen) {
			b.Laggard = b.seen
			return false
		}
		b.seen++
	}
	return true
}

// Alike reports whether all the cards of a Complete first round have one fingerprint.
func (b *Bus) Alike() bool {
	if b.tally != nil {
		return b.tally.outcome.Load()&unlike == 0
	}
	for rank, card := range b.Latest.Cards {
		if rank != b.member.rank && !card.has(&b.Terms) {
			return false
		}
	}
	return true
}

// SpinUntilAlike spins for a few microseconds at most, and reports whether the round is then Complete and Alike.
func (b *Bus) SpinUntilAlike() bool {
	spins := b.member.manner.Spins()
	if b.tally != nil {
		for ; spins > 0 && !b.Complete(); spins-- {
			pace.Relax()
		}
		return b.Complete() && b.Alike()
	}
	cards, me := b.Latest.Cards, b.member.rank
	for rank, card := range cards {
		if rank == me {
			continue
		}
		for card.flag.Load() != b.number {
			if spins--; spins < 0 {
				return false
			}
			pace.Relax()
		}
		if !card.has(&b.Terms) {
			return false
		}
	}
	b.seen = len(cards)
	return true
}

// Poll waits a little, without sleeping, and returns Complete.
func (b *Bus) Poll(p *pace.Patience) bool { return b.member.manner.Poll(p, b.Complete) }

// Sleep waits for at most d, until the round is Complete or something has
// happened that the caller should look into.
func (b *Bus) Sleep(d time.Duration) {
	m := b.member
	m.control.sleepers.Add(1)
	epoch := m.control.epoch.Load()
	if !b.Complete() && !m.disturbed() && !b.allFlagged() && !m.Left(b.seen) {
		sleep(&m.control.epoch, epoch, d)
	}
	m.control.sleepers.Add(-1)
}

func (m *Member) wakeRound() {
	m.control.epoch.Add(1)
	wake(&m.control.epoch)
}
