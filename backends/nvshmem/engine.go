package nvshmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/backends/nvshmem/internal/library"
	"lccl/internal/cuda"
)

// grace is how long a wait on the device outlasts its operation's timeout.
const grace = 5 * time.Second

// An engine runs one rank's operations for a team. What it has of the heap when
// it fails stays out of use, as work that touches it may remain on any stream.
type engine struct {
	*team
	kernels *ptx.Kernels
	arena   *arena
	// unmapped counts the ranks that only NVSHMEM's network transports reach.
	unmapped int
	stop     stop
	failure  atomic.Pointer[error]
	// native is nil unless NVSHMEM's collectives are in use. If they were asked for, obstacle says why not.
	native   *native
	obstacle string

	mu sync.Mutex
	// launchers are those of the operation that is not yet all on its stream.
	// The first has that stream, and each of the others a side stream.
	launchers []*launcher
	sides     []sideStream
	bounces   []*bounce
}

func newEngine(ctx context.Context, setup *gpu.Setup, t *team) (_ gpu.Engine, err error) {
	e := &engine{team: t, kernels: setup.Kernels}
	if e.arena, err = newArena(ctx, setup.Host, t); err != nil {
		return nil, err
	}
	for _, p := range e.arena.mapped {
		if p == 0 {
			e.unmapped++
		}
	}
	err = complete(ctx, t.device, func(s cuda.Stream) (err error) {
		if e.stop, err = newStop(); err != nil {
			return err
		}
		// CUDA loads a kernel at its first launch, for which it may wait until no other is spinning.
		return cmp.Or(t.lib.Signal(s, e.arena.inboxSlot(0), 0, backends.Add, t.PE), t.lib.Quiet(s))
	})
	if err == nil && t.wantsNative {
		e.native, e.obstacle, err = newNative(ctx, setup, t)
	}
	if err != nil {
		return nil, err
	}
	return e, nil
}

func (e *engine) String() string {
	text := fmt.Sprintf("nvshmem %s, PE %d of %d, %d of %d ranks mapped, %d KiB of staging",
		e.lib.Version, e.PE, e.PEs, e.size()-e.unmapped, e.size(), e.arena.own.Size>>10)
	if e.borrowed {
		text += ", in a world that other code started"
	}
	if e.native != nil {
		text += ", native collectives"
	} else if e.obstacle != "" {
		text += ", no native collectives (" + e.obstacle + ")"
	}
	switch e.Status {
	case library.Sharing:
		return text + ", sharing a GPU without MPS"
	case library.SharingByMPS:
		return text + ", sharing a GPU through MPS"
	default:
		return text
	}
}

func (e *engine) Enqueue(op *gpu.Op) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.err(); err != nil {
		return err
	}
	op.Stop = e.stop.pointer
	var plans []plan
	switch {
	case e.native != nil && !op.Deterministic && e.lib.Has(callOf(op)): // NVSHMEM's order of a sum may vary
		plans = []plan{e.native.collective(op)}
	case op.Kind.IsCollective():
		plans = []plan{e.collective(op)}
	case op.Kind == backends.Batch:
		plans = e.arena.messages.batch(op.Messages)
	default:
		access, err := e.access(op)
		if err != nil {
			return err
		}
		plans = []plan{access}
	}
	for i, p := range plans {
		s := &launcher{plan: p, engine: e, stream: op.Stream, timeout: gpu.WithGrace(op.Timeout, grace)}
		if i > 0 {
			s.stream, s.err = e.fork(i-1, op.Stream)
		}
		e.launchers = append(e.launchers, s)
	}
	return e.pump()
}

// fork returns side stream i, which is to follow what from has now.
func (e *engine) fork(i int, from cuda.Stream) (cuda.Stream, error) {
	for i >= len(e.sides) {
		side, err := newSideStream()
		if err != nil {
			return 0, err
		}
		e.sides = append(e.sides, side)
	}
	side := e.sides[i]
	return side.Stream, cmp.Or(side.end.Record(from), side.Wait(side.end))
}

// pump launches what it can of the launchers, in turns, and joins them once they have all ended.
func (e *engine) pump() error {
	for advanced := true; advanced && e.err() == nil; {
		advanced = false
		for _, s := range e.launchers {
			if advanced = s.advance() || advanced; s.err != nil {
				e.fail(s.err)
			}
		}
	}
	if e.err() == nil && slices.ContainsFunc(e.launchers, func(s *launcher) bool { return s.next < s.steps }) {
		return nil
	}
	for i, s := range e.launchers {
		if i > 0 {
			s.launch(func() error {
				end := e.sides[i-1].end
				return cmp.Or(end.Record(s.stream), e.launchers[0].stream.Wait(end))
			})
		}
		if err := s.release(); err != nil {
			e.fail(err)
		}
	}
	e.launchers = nil
	return e.err()
}

func (e *engine) Poll() (settled bool, err error) {
	if !e.mu.TryLock() {
		return false, e.err()
	}
	defer e.mu.Unlock()
	err = e.pump()
	return e.launchers == nil, err
}

// Late implements [gpu.Synchronizer].
func (e *engine) Late() []int {
	if e.native == nil {
		return nil
	}
	late, _ := e.native.late.Load().([]int)
	return late
}

func (e *engine) Abort(cause error) {
	e.fail(cause)
	e.stop.abort()
}

func (e *engine) Close(ctx context.Context) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err() == nil {
		e.linger(ctx)
		e.retire(e.arena.region)
	}
	e.stop.abort()
	if e.native != nil {
		e.native.close()
	}
	// A context that has failed frees nothing more, and there is no one left to tell.
	for _, s := range e.launchers {
		_ = s.release()
	}
	for _, side := range e.sides {
		_ = side.destroy()
	}
	for _, b := range e.bounces {
		if _ = b.idle.Destroy(); e.err() == nil {
			e.heap.Free(b.block)
		}
	}
}

// linger gives the peers until ctx ends to take what they were offered, since the process may be about to exit.
func (e *engine) linger(ctx context.Context) {
	_ = complete(ctx, e.device, func(stream cuda.Stream) error { // a peer that is later still finds the outbox
		s := &launcher{engine: e, stream: stream, timeout: time.Hour}
		e.arena.collectives.reclaimAll(s)
		if e.arena.messages.reclaimAll(s); e.unmapped > 0 {
			s.quiet() // they are waiting for this rank's counters in the same way
		}
		return s.err
	})
}

func (provider) Connect(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	team, err := join(ctx, s)
	if err != nil {
		return nil, err
	}
	e, err := newEngine(ctx, s, team)
	if err != nil && !errors.Is(err, backends.ErrUnsupported) {
		team.failed.Store(true)
	}
	return e, err
}
