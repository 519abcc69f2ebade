package membership

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/topology"
	"lccl/internal/clock"
	"lccl/internal/ranks"
)

// ProbeEvery is how often a waiting rank makes sure that the others are alive.
const ProbeEvery = 100 * time.Millisecond

// Nap returns how long a waiting rank may sleep before it looks at the others' health again.
func Nap(p *spin.Patience) time.Duration { return min(max(p.Left(clock.Now()), 0), ProbeEvery) }

// Health holds a communicator's first failure, and shares it with the other ranks.
type Health struct {
	// These are set before the Health is used. Each is called once, under its lock.
	// Announce tells other hosts of a report, or with none that this rank is leaving. Stop ends this rank's waits.
	Announce func(report []byte)
	Stop     func(cause error)

	rank, size int
	names      []int // the group's number for each rank of this host

	failure   atomic.Pointer[error]
	lastProbe atomic.Int64 // a clock.Instant

	// mu keeps bus mapped for callers that are not part of an operation.
	mu  sync.Mutex
	bus *shm.Member
}

// NewHealth returns the Health of rank, whose host's ranks share bus.
func NewHealth(placement *topology.Placement, rank int, bus *shm.Member) *Health {
	return &Health{rank: rank, size: placement.Size(), names: placement.Neighbors(rank), bus: bus}
}

// LeftEarly returns the error for a rank that has left in good order while an operation still needs it.
func LeftEarly(rank int, operation string) error {
	return backends.Faultf(backends.ErrPeerLost, []int{rank},
		"rank %d exited or destroyed the group before it finished %s", rank, operation)
}

// Blaming attributes a fault that names no rank to this one, which cannot do what is given.
func (h *Health) Blaming(what string, err error) error {
	if fault, ok := errors.AsType[*backends.Fault](err); ok && len(fault.Ranks) == 0 {
		return backends.Faultf(fault.Class, []int{h.rank}, "rank %d cannot %s: %s", h.rank, what, fault.Detail)
	}
	return err
}

// Err returns the failure, here or on any rank of this host. Only operations call it.
func (h *Health) Err() error {
	if failure := h.failure.Load(); failure != nil {
		return *failure
	}
	if h.bus.Alarm() != nil {
		return h.Fail(nil)
	}
	return nil
}

// IsWell reports whether Err would be nil.
func (h *Health) IsWell() bool { return h.failure.Load() == nil && !h.bus.Alarmed() }

// Check is Probe for any caller, and records what it finds.
func (h *Health) Check() error {
	var death error
	h.mu.Lock()
	if h.failure.Load() == nil {
		death = h.deaths()
	}
	h.mu.Unlock()
	return h.Fail(death)
}

// Probe is Err, but now and then also looks for ranks that have died.
func (h *Health) Probe(now clock.Instant) error {
	if err := h.Err(); err != nil || now.Sub(clock.Instant(h.lastProbe.Load())) < ProbeEvery {
		return err
	}
	h.lastProbe.Store(int64(now))
	return h.deaths()
}

func (h *Health) deaths() error {
	var dead []int
	for r, name := range h.names {
		if h.bus.Died(r) {
			dead = append(dead, name)
		}
	}
	if dead == nil {
		return nil
	}
	return &backends.Fault{Class: backends.ErrDied, Ranks: dead, Detail: ranks.List(dead) + " died"}
}

// Fail records cause, if any, unless this or another rank has failed first. It returns the first failure.
func (h *Health) Fail(cause error) error { return h.record(cause, nil) }

// Heard records the report of a rank on another host.
func (h *Health) Heard(report []byte) { _ = h.record(nil, report) }

// record is Fail for a cause of this rank's own, or else for another's report.
func (h *Health) record(cause error, report []byte) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if failure := h.failure.Load(); failure != nil {
		return *failure
	}
	if alarm := h.bus.Alarm(); alarm != nil {
		report = alarm
	}
	switch {
	case report != nil:
		cause = decodeReport(report, h.size)
	case cause == nil:
		return nil
	case !errors.Is(cause, backends.ErrClosed):
		report = encodeReport(cause, h.rank)
	}
	// The others hear before any caller here does, who might then close the communicator.
	if report != nil {
		h.bus.Raise(report)
	} else {
		h.bus.Leave()
	}
	h.Announce(report)
	h.failure.Store(&cause)
	h.bus.Interrupt()
	h.Stop(cause)
	return cause
}
