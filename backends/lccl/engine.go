package lccl

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap"
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/tuning"
)

// New returns an instance of the engine.
func New() backends.Collectives { return &engine{tuning: &tuning.Default} }

type engine struct {
	tuning *tuning.Table

	mu        sync.Mutex
	destroyed bool
	onDestroy []func()
}

const idSize = 32

func (e *engine) NewUniqueID() (backends.UniqueID, error) {
	id := make(backends.UniqueID, idSize)
	_, err := rand.Read(id)
	return id, err
}

func (e *engine) NewCommunicators(
	ctx context.Context, clique backends.Clique, ranks []backends.LocalRank,
) ([]backends.Communicator, error) {
	if len(clique.ID) != idSize {
		return nil, backends.Faultf(backends.ErrInvalid, nil, "the clique's id is not from NewUniqueID")
	}
	clique.Incarnations = slices.Clone(clique.Incarnations)
	seen := map[int]bool{}
	for _, r := range ranks {
		if r.Rank < 0 || r.Rank >= len(clique.Incarnations) || seen[r.Rank] {
			return nil, backends.Faultf(backends.ErrInvalid, nil,
				"rank %d is repeated, or not in a clique of %d", r.Rank, len(clique.Incarnations))
		}
		seen[r.Rank] = true
	}
	return e.together(ctx, len(ranks), func(ctx context.Context, i int) (*communicator, error) {
		return e.meet(ctx, clique, ranks[i])
	})
}

// meet makes one rank's communicator, and returns when all ranks have theirs.
func (e *engine) meet(ctx context.Context, clique backends.Clique, local backends.LocalRank) (*communicator, error) {
	s, invalid := settings.Read(local.Config.Getenv)
	b := bootstrap.New(e.tuning, clique, local.Rank, s)
	defer b.Discard()
	if err := b.Meet(ctx, local.Config.Store, invalid); err != nil {
		return nil, err
	}
	c, err := connect(ctx, b)
	if err == nil {
		b.Tidy(ctx)
	}
	return c, err
}

func (e *engine) SplitCommunicators(ctx context.Context, splits []backends.Split) ([]backends.Communicator, error) {
	for _, s := range splits {
		if _, ours := s.Parent.(*communicator); !ours || s.Color < backends.NoColor {
			return nil, backends.Faultf(backends.ErrInvalid, nil,
				"a split needs a communicator of this backend, and a color that is not negative (it is %d)", s.Color)
		}
	}
	return e.together(ctx, len(splits), func(ctx context.Context, i int) (*communicator, error) {
		return split(ctx, splits[i])
	})
}

// together makes n communicators at once, as they wait for each other: all, or none.
func (e *engine) together(
	ctx context.Context, n int, build func(ctx context.Context, i int) (*communicator, error),
) ([]backends.Communicator, error) {
	e.mu.Lock()
	destroyed := e.destroyed
	e.mu.Unlock()
	if destroyed {
		return nil, backends.Faultf(backends.ErrClosed, nil, "the backend has been destroyed")
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	comms := make([]backends.Communicator, n)
	var (
		builders sync.WaitGroup
		first    sync.Once
		failure  error
	)
	for i := range comms {
		builders.Go(func() {
			if c, err := build(ctx, i); err != nil {
				first.Do(func() { failure = err })
				cancel()
			} else if c != nil {
				comms[i] = c
			}
		})
	}
	builders.Wait()
	if failure == nil {
		return comms, nil
	}
	for _, c := range comms {
		if c != nil {
			c.Abort(failure)
			_ = c.Close() // ours never fails
		}
	}
	return nil, failure
}

func (e *engine) OnDestroy(f func()) {
	e.mu.Lock()
	destroyed := e.destroyed
	if !destroyed {
		e.onDestroy = append(e.onDestroy, f)
	}
	e.mu.Unlock()
	if destroyed {
		f()
	}
}

func (e *engine) Destroy() {
	e.mu.Lock()
	callbacks := e.onDestroy
	e.destroyed, e.onDestroy = true, nil
	e.mu.Unlock()
	for _, f := range callbacks {
		f()
	}
}
