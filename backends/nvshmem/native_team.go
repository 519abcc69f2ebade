package nvshmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"lccl/backends/internal/gpu"
	"lccl/backends/nvshmem/internal/heap"
	"lccl/backends/nvshmem/internal/library"
	"lccl/internal/cuda"
	"lccl/internal/setting"
)

// A nativeTeam is one of NVSHMEM's own teams, with what its collectives need. It serves one group at a time.
// Destroying a team waits for the device, so a native team is kept for the next group of the same PEs.
//
// None is NVSHMEM's team of all PEs: nvshmem_malloc and torch use that one, at times of their own.
type nativeTeam struct {
	handle library.Team
	pes    []int
	// seat is the same on all its PEs, and above that of every native team that any of them had before.
	seat int
	// NVSHMEM's kernels touch only these two boxes, and run only on this stream.
	source, target cuda.Pointer
	boxSize        int
	stream         sideStream
	// staged marks, on an operation's stream, that the boxes are ready.
	staged cuda.Event
	// idle is set when its group has closed in good order.
	idle atomic.Bool
}

// NVSHMEM exits when it runs out of teams, and with NVLink multicast it makes up to 48 more
// for each one. So each native team is given a seat of so many, and one seat is left for its own.
const (
	teamsPerSeat  = 64
	maxTeams      = "NVSHMEM_MAX_TEAMS"
	usualMaxTeams = 2 * teamsPerSeat
)

// seats returns how many native teams this PE has room for, or why it can have none.
func (t *team) seats(getenv func(string) string) (int, error) {
	switch {
	case !t.Status.HasTeams():
		return 0, errors.New("NVSHMEM has none on a GPU that is shared without MPS")
	case t.lib.Lacks != "":
		return 0, fmt.Errorf("NVSHMEM %s lacks %s", t.lib.Version, t.lib.Lacks)
	case t.size() == 1:
		return 0, errors.New("it is alone")
	}
	most, err := setting.Number(getenv, maxTeams, "a number of teams", usualMaxTeams, 0, math.MaxInt32)
	return most/teamsPerSeat - 1, err
}

// acquireNativeTeam is called by all ranks. It returns their native team, or on all of them the obstacle to one.
func (t *team) acquireNativeTeam(ctx context.Context, s *gpu.Setup) (c *nativeTeam, obstacle string, err error) {
	seats, objection := t.seats(s.Config.Getenv)
	if rank, text, err := gpu.FirstObjection(ctx, s.Host, objection); rank >= 0 {
		return nil, fmt.Sprintf("rank %d: %s", rank, text), nil
	} else if err != nil {
		return nil, "", err
	}
	err = exclusively(ctx, s.Host, func() error {
		type roster struct{ Idle, NextSeat, Seats int }
		mine := roster{Idle: -1, Seats: seats}
		var idle *nativeTeam
		for _, old := range t.nativeTeams {
			if mine.NextSeat = old.seat + 1; old.idle.Load() && slices.Equal(old.pes, t.pes) {
				idle, mine.Idle = old, old.seat
			}
		}
		all, err := gpu.Share(ctx, s.Host, mine)
		if err != nil {
			return err
		}
		seat := slices.MaxFunc(all, func(a, b roster) int { return cmp.Compare(a.NextSeat, b.NextSeat) }).NextSeat
		switch {
		case idle != nil && !slices.ContainsFunc(all, func(r roster) bool { return r.Idle != mine.Idle }):
			c = idle
			c.idle.Store(false)
		case slices.ContainsFunc(all, func(r roster) bool { return r.Seats <= seat }):
			obstacle = fmt.Sprintf("another team needs %s=%d", maxTeams, (seat+2)*teamsPerSeat)
		default:
			c, obstacle, err = t.newNativeTeam(ctx, s.Host, seat)
		}
		return err
	})
	return c, obstacle, err
}

// newNativeTeam is for ranks that hold their processes' locks.
func (t *team) newNativeTeam(ctx context.Context, host gpu.Host, seat int) (_ *nativeTeam, obstacle string, err error) {
	c := &nativeTeam{pes: t.pes, seat: seat, boxSize: heap.Round(max(t.reserve/groupsPerReserve/2, t.size()*partAlignment))}
	var short int
	if c.source, short, err = t.takeAligned(ctx, host, 2*c.boxSize); short >= 0 {
		return nil, fmt.Sprintf("rank %d has no room for their staging: raise %s", short, setting.NVSHMEMReserve), nil
	} else if err != nil {
		return nil, "", err
	}
	c.target = c.source.Add(c.boxSize)

	var id uint64
	unready := t.device.Do(func() (err error) {
		if c.stream, err = newSideStream(); err == nil {
			c.staged, err = cuda.NewEvent()
		}
		if err == nil {
			id, err = t.lib.NewTeamID()
		}
		return err
	})
	// A PE that began a team without the others would never finish it.
	if err := raise(ctx, host, unready); err != nil {
		return nil, "", err
	}
	ids, err := gpu.Share(ctx, host, id)
	if err == nil {
		c.handle, err = t.lib.NewTeam(ctx, t.device, ids[0], t.rank, t.size())
	}
	if err != nil {
		return nil, "", err
	}
	t.nativeTeams = append(t.nativeTeams, c)
	return c, "", nil
}
