package shm

import (
	"sync/atomic"
	"time"
	"unsafe"

	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/spin"
)

// A ring carries bytes in one direction, in records. A record starts on a cache line with a word that has its
// length, and does not wrap. The reader watches that word, so a small message crosses between cores as one line.
//
// What lay there a lap before could look like a length. So the writer clears the word of the next record before it
// sets that of this one, and the reader looks at no word but the one after the last record that it has read.
type ring struct {
	*cursors
	offset int
	data   []byte
	// position counts the bytes of the records that this end has finished with.
	position uint64
}

// cursors tell a ring's writer how far its reader has come.
type cursors struct {
	read    atomic.Uint64
	blocked atomic.Uint32 // set by the writer, which wants to hear of free space
	_       [line - 12]byte
}

const (
	recordAlignment = 64
	lengthSize      = 8
	// alignedFrom is the least length whose bytes start on a line of their own, which makes them faster to copy.
	alignedFrom = 1 << 10
	// longestBurst lets a message be read while it is written. The last two bursts are halved, as the reader ends one burst behind.
	longestBurst = 32 << 10

	// shortestBurst is the least that is worth a record of its own, to be read while the next is written.
	shortestBurst = 2 << 10
	// MinRingSize has room for a record, and for the word of the next.
	MinRingSize = 2 * recordAlignment
)

func (s *segment) ring(from, to int) ring {
	offset := s.rings + (from*s.Ranks+to)*s.ringSpacing
	data := s.memory[offset+int(unsafe.Sizeof(cursors{})):][:s.RingSize]
	return ring{cursors: at[cursors](s.memory, offset), offset: offset, data: data}
}

// from returns the memory from position to the end of the ring.
func (r *ring) from(position uint64) []byte { return r.data[position&uint64(len(r.data)-1):] }

// startOf returns where the bytes are in a record of that length.
func startOf(length int) int {
	if length >= alignedFrom {
		return recordAlignment
	}
	return lengthSize
}

// sizeOf returns how much of the ring a record of that length takes.
func sizeOf(length int) int { return roundUp(startOf(length)+length, recordAlignment) }

// longestIn returns the greatest length of a record that fits in space, a multiple of recordAlignment.
func longestIn(space int) int { return max(space-startOf(space-lengthSize), 0) }

// A Pipe is an ordered stream of bytes to and from one rank, which may be this
// one. No call blocks. One goroutine at a time uses it, and there is one for each rank.
type Pipe struct {
	member  *Member
	peer    int
	out, in ring
	// These are set once the rings have memory.
	writable, readable bool
	copier             cache.Copier
	// burst bounds a record's payload, so that the reader starts before the writer has filled the ring.
	burst int
	// freed is out.read as last seen. Looking again would fetch a line from the reader's core.
	freed uint64
	// unread is what is left of the record that is being read, which has that size.
	unread     []byte
	recordSize int
	uncached   bool
}

// Pipe returns the stream between this rank and peer.
func (m *Member) Pipe(peer int) *Pipe {
	s := m.segment
	return &Pipe{member: m, peer: peer, out: s.ring(m.rank, peer), in: s.ring(peer, m.rank), burst: min(s.RingSize/8, longestBurst)}
}

// Write sends a prefix of header and payload together, and returns its length.
// If that is 0, the bell rings when there is room.
func (p *Pipe) Write(header, payload []byte) (int, error) {
	if m := p.member; !p.writable {
		if err := m.segment.reserve(p.out.offset, m.segment.ringSpacing); err != nil {
			return 0, err
		}
		p.writable = true
		m.statuses[p.peer].senders.Or(1 << m.rank)
	}
	wanted := len(header) + p.burstOf(payload)
	length := p.fit(wanted)
	if length == 0 {
		p.out.blocked.Store(1)
		if length = p.fit(wanted); length == 0 {
			return 0, nil
		}
	}
	header = header[:min(len(header), length)]
	p.put(header, payload[:length-len(header)])
	return length, nil
}

// burstOf returns how much of payload the next record is to carry.
func (p *Pipe) burstOf(payload []byte) int {
	if len(payload) <= 2*p.burst {
		return min(len(payload), p.burst/2)
	}
	return p.burst
}

// WriteWhole sends header and payload, or else nothing. The first record has all of header, which is at most 56 bytes.
func (p *Pipe) WriteWhole(header, payload []byte) bool {
	if !p.writable { // even its cursors have no memory yet
		return false
	}
	burst := min(max(roundUp(len(payload)/2, recordAlignment), shortestBurst), p.burst/2)
	length := len(header) + len(payload)
	// A record takes less than two lines besides its bytes, and the ring's end may cut one in two.
	fits := len(payload) <= burst && p.fit(length) == length || p.hasRoom(length+2*recordAlignment*(len(payload)/burst+2))
	if !fits {
		return false
	}
	for len(header) > 0 || len(payload) > 0 {
		n := p.fit(len(header)+min(len(payload), burst)) - len(header)
		p.put(header, payload[:n])
		header, payload = nil, payload[n:]
	}
	return true
}

// room returns how much of the ring is known to be free.
func (p *Pipe) room() int {
	capacity := uint64(len(p.out.data) - recordAlignment)
	return int(capacity-min(p.out.position-p.freed, capacity)) &^ (recordAlignment - 1)
}

func (p *Pipe) hasRoom(size int) bool {
	if p.room() < size {
		p.freed = p.out.read.Load()
	}
	return p.room() >= size
}

// fit returns how many of wanted bytes the next record has room for.
func (p *Pipe) fit(wanted int) int {
	p.hasRoom(sizeOf(wanted))
	space := min(p.room(), len(p.out.from(p.out.position)))
	if space >= sizeOf(wanted) {
		return wanted
	}
	return min(wanted, longestIn(space))
}

// put writes a record that fits, and is not empty.
func (p *Pipe) put(header, payload []byte) {
	r, length := &p.out, len(header)+len(payload)
	record := r.from(r.position)
	r.position += uint64(sizeOf(length))
	*at[uint64](r.from(r.position), 0) = 0
	body := record[startOf(length):][:length]
	p.copier.Copy(body[len(header):], payload)
	copy(body, header) // last, as the reader keeps taking this line back
	at[atomic.Uint64](record, 0).Store(uint64(length))
	p.member.Ring(p.peer)
	cache.Claim(r.from(r.position + recordAlignment)[:recordAlignment]) // where the next small record will clear a word
}

// next reports whether there are unread bytes, going on to the next record if need be.
func (p *Pipe) next() bool {
	if len(p.unread) > 0 {
		return true
	}
	if m := p.member; !p.readable {
		if p.readable = m.statuses[m.rank].senders.Load()>>p.peer&1 != 0; !p.readable {
			return false
		}
	}
	record := p.in.from(p.in.position)
	word := at[atomic.Uint64](record, 0).Load()
	if word == 0 {
		return false
	}
	length := int(min(word, uint64(longestIn(len(record)))))
	p.unread, p.recordSize = record[startOf(length):][:length], sizeOf(length)
	return true
}

// Read fills a prefix of dst, and returns its length. If that is 0, the bell
// rings when there is more.
func (p *Pipe) Read(dst []byte) (int, error) {
	if !p.next() {
		return 0, nil
	}
	n := min(len(dst), len(p.unread))
	if p.take(dst[:n]); len(p.unread) == 0 {
		p.free()
	}
	return n, nil
}

// SetUncached says whether what is read from now on is written past the caches.
func (p *Pipe) SetUncached(uncached bool) { p.uncached = uncached }

// Peek returns the rest of a record, for which it spins for a few microseconds at most, or else nothing.
func (p *Pipe) Peek() []byte {
	for spins := p.member.manner.Spins(); !p.next() && spins > 0; spins-- {
		spin.Relax()
	}
	return p.unread
}

// ReadWhole passes over skip of the bytes that Peek has returned, and fills dst. If the next record is
// more than a few microseconds late, it returns false, and all those bytes are still to be read.
func (p *Pipe) ReadWhole(skip int, dst []byte) bool {
	position, unread, recordSize := p.in.position, p.unread, p.recordSize
	for p.unread = p.unread[skip:]; ; {
		n := min(len(dst), len(p.unread))
		if p.take(dst[:n]); n == len(dst) {
			p.free()
			return true
		}
		if dst = dst[n:]; len(p.Peek()) == 0 {
			p.in.position, p.unread, p.recordSize = position, unread, recordSize
			return false
		}
	}
}

// take fills dst from the record that is being read.
func (p *Pipe) take(dst []byte) {
	cache.Take(dst, p.unread[:len(dst)], p.uncached)
	if p.unread = p.unread[len(dst):]; len(p.unread) == 0 {
		p.in.position += uint64(p.recordSize)
	}
}

// free gives the writer the records that have been read.
func (p *Pipe) free() {
	r := &p.in
	if r.read.Store(r.position); r.blocked.Load() != 0 {
		r.blocked.Store(0)
		p.member.Ring(p.peer)
	}
}

// Senders returns the set of ranks that have ever written to this one.
func (m *Member) Senders() uint64 { return m.statuses[m.rank].senders.Load() }

// Ring rings rank's bell.
func (m *Member) Ring(rank int) {
	s := m.statuses[rank]
	s.bell.Add(1)
	if s.asleep.Load() != 0 {
		wake(&s.bell)
	}
}

// Bell returns a number that changes when this rank's bell rings.
func (m *Member) Bell() uint32 { return m.statuses[m.rank].bell.Load() }

// PollBell waits a little, without sleeping, and reports whether Bell has changed from seen.
func (m *Member) PollBell(seen uint32, p *spin.Patience) bool {
	return m.manner.Poll(p, func() bool { return m.Bell() != seen })
}

// SleepOnBell waits for at most d, until Bell has changed from seen. One goroutine at a time calls it.
func (m *Member) SleepOnBell(seen uint32, d time.Duration) {
	s := m.statuses[m.rank]
	s.asleep.Store(1)
	sleep(&s.bell, seen, d)
	s.asleep.Store(0)
}
