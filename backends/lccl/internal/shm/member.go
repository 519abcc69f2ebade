package shm

import (
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"lccl/backends/lccl/internal/spin"
)

// A Member is one rank's place in a segment.
//
// While it is attached, it holds a POSIX lock on its byte of the file. The
// kernel drops that lock when the process ends in any way, keeps it while the
// process is merely stopped, and gives it to no child. So peers can tell the
// dead from the slow without a connection, a thread or a heartbeat.
type Member struct {
	Bus
	// Settle counts the CPUs on which any of the ranks may run, and those on which this one may.
	HostCores, OwnCores int

	segment  *segment
	rank     int
	control  *control
	statuses []*status
	manner   spin.Manner
	// interrupted ends this member's waits, as an alarm ends everyone's.
	interrupted atomic.Bool
}

// Settle chooses how to wait. It is called once, when all ranks have attached.
func (m *Member) Settle() {
	var cores [2]uint64
	for _, s := range m.statuses {
		cores[0] |= s.cores[0]
		cores[1] |= s.cores[1]
	}
	count := func(set [2]uint64) int { return bits.OnesCount64(set[0]) + bits.OnesCount64(set[1]) }
	m.HostCores, m.OwnCores = count(cores), count(m.statuses[m.rank].cores)
	m.manner = spin.Manner{
		Spin:       m.HostCores >= len(m.statuses),
		Goroutines: bits.OnesCount64(m.segment.residents.Load()) > 1,
	}
}

// Manner returns what Settle has chosen.
func (m *Member) Manner() spin.Manner { return m.manner }

// Left reports whether rank has left in good order. All that it wrote before is visible.
func (m *Member) Left(rank int) bool { return m.statuses[rank].state.Load() == left }

// Died reports whether rank's process has ended without leaving. It makes a system call.
func (m *Member) Died(rank int) bool {
	// A process does not see its own locks. A rank becomes resident, then joins.
	s := m.statuses[rank]
	if s.state.Load() != joined || m.segment.residents.Load()>>rank&1 != 0 {
		return false
	}
	held, err := m.segment.lock(unix.F_GETLK, rank)
	// A rank leaves before it unlocks, so the state is read again.
	return err == nil && held == unix.F_UNLCK && s.state.Load() == joined
}

// Raise hands report to every rank and wakes them, unless some rank raised an alarm first.
func (m *Member) Raise(report []byte) {
	if m.control.claimed.CompareAndSwap(0, 1) {
		m.control.alarm.Store(uint32(copy(m.control.report[:], report)))
		m.wakeAll()
	}
}

// Alarmed reports whether a report has been raised.
func (m *Member) Alarmed() bool { return m.control.alarm.Load() != 0 }

// Alarm returns the report that was raised, or nil.
func (m *Member) Alarm() []byte {
	if n := m.control.alarm.Load(); n != 0 {
		return m.control.report[:min(n, ReportSize)]
	}
	return nil
}

// LeaveOut tells rank that this one may go on without it.
func (m *Member) LeaveOut(rank int) { m.statuses[m.rank].leftOut.Or(1 << rank) }

// LeftOutBy reports whether rank has called LeaveOut on this one.
func (m *Member) LeftOutBy(rank int) bool { return m.statuses[rank].leftOut.Load()>>m.rank&1 != 0 }

// Supersede marks the segment as one from which some of its ranks have gone on together.
func (m *Member) Supersede() { m.control.superseded.Store(true) }

// Superseded reports whether any rank has called Supersede.
func (m *Member) Superseded() bool { return m.control.superseded.Load() }

// Interrupt ends this member's waits, now and later.
func (m *Member) Interrupt() {
	m.interrupted.Store(true)
	m.wakeRound()
	m.Ring(m.rank)
}

func (m *Member) disturbed() bool { return m.interrupted.Load() || m.Alarmed() }

// Leave tells the other ranks that this one will write nothing more.
func (m *Member) Leave() {
	m.statuses[m.rank].state.Store(left)
	m.wakeAll()
}

func (m *Member) wakeAll() {
	m.wakeRound()
	for rank := range m.statuses {
		m.Ring(rank)
	}
}

// Close gives up the segment, after Leave. No other call may be running or follow.
func (m *Member) Close() { m.segment.release() }

func (m *Member) wakeRound() {
	m.control.epoch.Add(1)
	wake(&m.control.epoch)
}
