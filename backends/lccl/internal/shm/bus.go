package shm

import (
	"time"
	"unsafe"

	"lccl/backends/lccl/internal/spin"
)

// A Round has a Header, a table of two counts for each rank and one more word, and a slot, for each rank.
type Round struct {
	// Index is below Arrangements, and says where the round's memory is.
	Index   int
	Headers []*Header
	Tables  [][]int64
	Slots   [][]byte
	// whole is set if the round was all of its operation.
	whole bool
	// swapped is the same round with its two slots exchanged, if there are just two.
	swapped *Round
}

// Arrangements counts each round twice, since a pair of ranks swaps its slots; see [Bus].
const Arrangements = 2 * Rounds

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
// Two ranks swap their slots of a round that was a whole operation, when it becomes Draft again. Each then
// writes the lines that it has read, which are in its cache, so a line crosses between cores once and not twice.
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
	start    int // how much later it lies in the segment than the first bus
	all      *[Rounds]Round
	tally    *tally // nil on a small host
	number   uint32 // Latest's
	seen     int    // ranks below this are known to have published Latest
	reserved int    // bytes at the start of each of this rank's slots
}

// OpenBus returns one of the buses after the Member's own, which is number 0. It is called once for each.
func (m *Member) OpenBus(number int) (*Bus, error) {
	s := m.segment
	if err := s.reserve(number*s.busSpacing, s.slots); err != nil {
		return nil, err
	}
	bus := newBus(m, number*s.busSpacing)
	return &bus, nil
}

func newBus(m *Member, start int) Bus {
	s := m.segment
	var all [Rounds]Round
	for i := range all {
		all[i].Index = i
		for rank := range s.Ranks {
			header := start + s.headers + (rank*Rounds+i)*s.headerSize
			table := at[int64](s.memory, header+int(unsafe.Sizeof(Header{})))
			all[i].Headers = append(all[i].Headers, at[Header](s.memory, header))
			all[i].Tables = append(all[i].Tables, unsafe.Slice(table, 2*s.Ranks+1))
			all[i].Slots = append(all[i].Slots, s.memory[start+s.slots+rank*s.slotsSize+i*s.SlotSize:][:s.SlotSize:s.SlotSize])
		}
		if r := &all[i]; s.Ranks == 2 {
			r.swapped = &Round{Index: i + Rounds, Headers: r.Headers, Tables: r.Tables, Slots: [][]byte{r.Slots[1], r.Slots[0]}, swapped: r}
		}
	}
	return Bus{
		Draft: &all[0], Previous: &all[1], Latest: &all[2],
		member: m, start: start, all: &all, tally: s.tally(start, m.rank), seen: s.Ranks,
	}
}

// HeadersOf returns rank's header of each round, which rank may be writing. Any goroutine may call it.
func (b *Bus) HeadersOf(rank int) (headers [Rounds]*Header) {
	for i := range headers {
		headers[i] = b.all[i].Headers[rank]
	}
	return headers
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
	for rank := range s.Ranks {
		for round := 0; round < Rounds && (rank == b.member.rank || s.Ranks == 2); round++ {
			if err := s.reserve(b.start+s.slots+rank*s.slotsSize+round*s.SlotSize, size); err != nil {
				return err
			}
		}
	}
	b.reserved = size
	return nil
}

// Open is Publish for the first round of an operation, as it is on all ranks.
func (b *Bus) Open(terms Fingerprint) {
	header := b.Draft.Headers[b.member.rank]
	b.Terms = terms
	header.Seq, header.Call, header.Count, header.Shape = terms.Seq, terms.Call, terms.Count, terms.Shape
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
		b.tally.arrive(m.rank, b.number, b.Latest.Headers, terms)
	}
	b.Latest.Headers[m.rank].flag.Store(b.number)
	// Only the last to arrive wakes the sleepers, so a round costs one system
	// call however many they are. Atomics are sequentially consistent: whoever
	// stores the last flag sees all flags, and either sees a sleeper's count or
	// is seen by that sleeper's last look.
	if m.control.sleepers.Load() != 0 && b.Complete() {
		m.wakeRound()
	}
	b.Latest.whole, b.Previous.whole = terms != nil, b.Previous.whole && terms != nil
	if d := b.Draft; d.whole && d.swapped != nil {
		b.Draft = d.swapped
	}
}

// Published reports whether rank has published the Latest round.
func (b *Bus) Published(rank int) bool {
	return rank == b.member.rank || b.Latest.Headers[rank].flag.Load() == b.number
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
	if b.Laggard = int(outcome%MaxRanks) % len(b.Latest.Headers); b.Laggard == b.member.rank {
		b.Laggard = -1
	}
	return true
}

func (b *Bus) allFlagged() bool {
	for b.seen < len(b.Latest.Headers) {
		if !b.Published(b.seen) {
			b.Laggard = b.seen
			return false
		}
		b.seen++
	}
	return true
}

// Alike reports whether all the headers of a Complete first round have one fingerprint.
func (b *Bus) Alike() bool {
	if b.tally != nil {
		return b.tally.outcome.Load()&unlike == 0
	}
	for rank, header := range b.Latest.Headers {
		if rank != b.member.rank && !header.has(&b.Terms) {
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
			spin.Relax()
		}
		return b.Complete() && b.Alike()
	}
	headers, me := b.Latest.Headers, b.member.rank
	for rank, header := range headers {
		if rank == me {
			continue
		}
		for header.flag.Load() != b.number {
			if spins--; spins < 0 {
				return false
			}
			spin.Relax()
		}
		if !header.has(&b.Terms) {
			return false
		}
	}
	b.seen = len(headers)
	return true
}

// Poll waits a little, without sleeping, and returns Complete.
func (b *Bus) Poll(p *spin.Patience) bool { return b.member.manner.Poll(p, b.Complete) }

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
