package shm

import (
	"sync/atomic"
	"time"
	"unsafe"

	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/spin"
)

// cursors count the bytes that have gone into and out of a ring. Each has one writer.
type cursors struct {
	written atomic.Uint64
	_       [line - 8]byte
	read    atomic.Uint64
	blocked atomic.Uint32 // set by the writer, which wants to hear of free space
	_       [line - 12]byte
}

// A ring carries bytes in one direction.
type ring struct {
	*cursors
	offset int
	data   []byte
}

func (s *segment) ring(from, to int) ring {
	offset := s.rings + (from*s.Ranks+to)*s.ringSpacing
	data := s.memory[offset+int(unsafe.Sizeof(cursors{})):][:s.RingSize]
	return ring{at[cursors](s.memory, offset), offset, data}
}

// span returns the memory of n bytes from position on, which may wrap.
func (r ring) span(position uint64, n int) (first, second []byte) {
	first = r.data[position&uint64(len(r.data)-1):]
	if n <= len(first) {
		return first[:n], nil
	}
	return first, r.data[:n-len(first)]
}

// longestBurst lets a message of 64 KiB be read while it is written.
const longestBurst = 32 << 10

// A Pipe is an ordered stream of bytes to and from one rank, which may be this
// one. No call blocks. One goroutine at a time uses it.
type Pipe struct {
	member   *Member
	peer     int
	out, in  ring
	reserved bool
	copier   cache.Copier
	// burst bounds one call, so that the reader starts before the writer has filled the ring.
	burst int
}

// Pipe returns the stream between this rank and peer.
func (m *Member) Pipe(peer int) *Pipe {
	s := m.segment
	return &Pipe{member: m, peer: peer, out: s.ring(m.rank, peer), in: s.ring(peer, m.rank), burst: min(s.RingSize/8, longestBurst)}
}

// Write sends a prefix of header and payload together, and returns its length.
// If that is 0, the bell rings when there is room.
func (p *Pipe) Write(header, payload []byte) (int, error) {
	m, r := p.member, p.out
	if !p.reserved {
		if err := m.segment.reserve(r.offset, m.segment.ringSpacing); err != nil {
			return 0, err
		}
		p.reserved = true
		m.statuses[p.peer].senders.Or(1 << m.rank)
	}
	position := r.written.Load()
	room := r.room(position)
	if room == 0 {
		r.blocked.Store(1)
		if room = r.room(position); room == 0 {
			return 0, nil
		}
	}
	total := 0
	for _, src := range [...][]byte{header, payload} {
		n := min(len(src), room-total, p.burst)
		first, second := r.span(position+uint64(total), n)
		p.copier.Copy(first, src[:len(first)])
		p.copier.Copy(second, src[len(first):n])
		if total += n; n < len(src) {
			break
		}
	}
	r.written.Store(position + uint64(total))
	m.Ring(p.peer)
	return total, nil
}

func (r ring) room(written uint64) int {
	return len(r.data) - int(min(written-r.read.Load(), uint64(len(r.data))))
}

// Read fills a prefix of dst, and returns its length. If that is 0, the bell
// rings when there is more.
func (p *Pipe) Read(dst []byte) (int, error) {
	m, r := p.member, p.in
	if m.statuses[m.rank].senders.Load()>>p.peer&1 == 0 {
		return 0, nil
	}
	position := r.read.Load()
	n := int(min(r.written.Load()-position, uint64(min(len(dst), p.burst))))
	if n == 0 {
		return 0, nil
	}
	first, second := r.span(position, n)
	cache.Take(dst[:len(first)], first, false)
	cache.Take(dst[len(first):n], second, false)
	r.read.Store(position + uint64(n))
	if r.blocked.Load() != 0 {
		r.blocked.Store(0)
		m.Ring(p.peer)
	}
	return n, nil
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
