package gpu

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/bug"
	"lccl/internal/setting"
)

const defaultTimeout = 30 * time.Minute

// A builder makes an engine, and says whose it is.
type builder func(context.Context, *Setup) (Engine, Provider, error)

// slot returns one of l's, and begins to connect it if need be.
func (c *communicator) slot(l *link, index int, timeout time.Duration, build builder) *slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := l.slots[index]; s != nil {
		return s
	}
	s := &slot{ready: make(chan struct{})}
	l.slots[index] = s
	if closed := c.closed.Load(); closed != nil {
		s.err = *closed
		close(s.ready)
		return s
	}
	if l.key != allRanks {
		timeout = WithGrace(timeout, time.Second) // a message's own timeout has better words
	}
	c.connecting.Go(func() {
		ctx, stop := c.whileWell(context.Background(), timeout)
		defer stop()
		if s.err = bug.Guard(func() error { return c.connect(ctx, l, index, build) }); s.err != nil {
			s.err = c.fail(s.err)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if close(s.ready); c.aborted != nil {
			l.abortEngine(s, c.aborted)
		}
	})
	return s
}

// whileWell returns a context that ends after timeout, or soon after the group has failed on any rank.
func (c *communicator) whileWell(ctx context.Context, timeout time.Duration) (_ context.Context, stop func()) {
	ctx, release := context.WithTimeout(ctx, timeout)
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for ctx.Err() == nil {
			select {
			case <-ctx.Done():
			case <-c.life.Done():
				cancel(context.Cause(c.life))
			case <-time.After(20 * time.Millisecond):
				if err := c.Err(); err != nil {
					cancel(err)
				}
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		release()
		watcher.Wait()
	}
}

// gather is [Subgroup] for members that then exchange something, so that none can be done
// and gone before this returns. One that has left would otherwise be awaited until the timeout.
func (c *communicator) gather(ctx context.Context, name string, members []int) (Host, error) {
	var watcher sync.WaitGroup
	gathered := make(chan struct{})
	defer watcher.Wait()
	defer close(gathered)
	watcher.Go(func() {
		for {
			select {
			case <-gathered:
				return
			case <-time.After(20 * time.Millisecond):
			}
			if at := slices.IndexFunc(members, c.host.HasLeft); at >= 0 {
				_ = c.fail(backends.Faultf(backends.ErrPeerLost, []int{members[at]}, // which ends ctx
					"rank %d has left the group, and its GPU is needed", members[at]))
				return
			}
		}
	})
	return Subgroup(ctx, c.host, name, members)
}

func (c *communicator) connect(ctx context.Context, l *link, index int, build builder) error {
	host, err := c.gather(ctx, fmt.Sprintf("device %q, engine %d of %t", c.label, index, l.key == allRanks), l.members)
	if err != nil {
		return err
	}
	isMain := l.key == allRanks && index == 0
	var predecessor *Predecessor
	c.mu.Lock()
	s := l.slots[index]
	if isMain {
		l.comparer, predecessor, c.predecessor = host, c.predecessor, nil
	} else {
		defer c.passToChecker(l, s, host)
	}
	c.mu.Unlock()
	if predecessor != nil {
		defer func() {
			ctx, cancel := context.WithTimeout(ctx, closeTime)
			defer cancel()
			c.closeEngine(ctx, predecessor.Engine)
		}()
	}

	if isMain && c.Size() > 1 {
		if err := c.connectChecker(ctx, l); err != nil {
			return err
		}
	}

	setup, err := c.meet(ctx, host)
	if err == nil {
		// Loading and pinning wait for the device. Later, an operation may be there that cannot end before this rank goes on.
		s.kernels, err = ptx.LoadWithin(ctx, c.device)
	}
	if err == nil {
		err = c.device.Do(c.latches.reserve)
	}
	if err == nil {
		setup.Kernels, setup.Predecessor, setup.OnlyMessages = s.kernels, predecessor, l.key != allRanks
		var engine Engine
		if engine, s.provider, err = build(ctx, setup); err == nil {
			s.engine, s.description = engine, engine.String()
		}
	}
	if err != nil {
		c.awaitCause(err)
		return c.fail(l.inGroupsTerms(err)) // before the host is closed, which the others would take for the cause
	}
	if on, _ := setting.Debug(c.config.Getenv); on { // the host has checked it
		slog.Info("lccl: connected GPUs", "rank", c.Rank(), "ranks", l.members, "engine", s.description)
	}
	return nil
}

// passToChecker closes the host with which a slot has connected, unless its link needs that for a checker.
func (c *communicator) passToChecker(l *link, s *slot, host Host) {
	if _, spoils := s.provider.(Spoiler); !spoils || s.engine == nil || l.key == allRanks {
		_ = host.Close() // ours never fails
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l.checker = &checker{comm: c, host: host}
}

func (c *communicator) connectChecker(ctx context.Context, l *link) error {
	host, err := c.gather(ctx, fmt.Sprintf("device %q, checker", c.label), l.members)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l.checker = &checker{comm: c, host: host}
	return nil
}

// meet learns where the ranks' devices are.
func (c *communicator) meet(ctx context.Context, host Host) (*Setup, error) {
	type hello struct{ Backend, UUID string }
	hellos, err := Share(ctx, host, hello{c.name, c.device.UUID})
	if err != nil {
		return nil, err
	}
	if odd := slices.IndexFunc(hellos, func(other hello) bool { return other.Backend != hellos[0].Backend }); odd >= 0 {
		return nil, backends.Faultf(backends.ErrMismatch, []int{0, odd},
			"rank %d has LCCL_CUDA_BACKEND=%s, but rank 0 has %s", odd, hellos[odd].Backend, hellos[0].Backend)
	}
	setup := &Setup{Rank: host.Rank(), Device: c.device, Config: c.config, Host: host}
	for r, other := range hellos {
		peer := Peer{UUID: other.UUID}
		peer.Host, peer.Process = host.Whereabouts(r)
		setup.Peers = append(setup.Peers, peer)
	}
	return setup, nil
}

// buildFirst connects the first provider, unless the policy lets any rank's objection choose the second for all.
func (c *communicator) buildFirst(ctx context.Context, s *Setup) (Engine, Provider, error) {
	if chooser, ok := c.first.(Chooser); ok && c.lenient {
		rank, objection, err := FirstObjection(ctx, s.Host, chooser.Objection(s))
		if err != nil {
			return nil, nil, err
		}
		if rank >= 0 {
			if on, _ := setting.Debug(c.config.Getenv); on {
				slog.Info("lccl: not using "+c.first.Name(), "because of rank", rank, "cause", objection)
			}
			return c.buildWith(ctx, c.second, s, objection)
		}
	}
	return c.buildWith(ctx, c.first, s, "LCCL_CUDA_BACKEND is "+c.name)
}

// buildWith connects the provider that is to serve the collectives, for the reason given.
func (c *communicator) buildWith(ctx context.Context, p Provider, s *Setup, reason string) (Engine, Provider, error) {
	if _, takes := p.(Configurable); !takes && len(s.Config.NCCL) > 0 {
		return nil, nil, backends.Faultf(backends.ErrUnsupported, []int{s.Rank}, "rank %d has options for NCCL (%s), but runs on %s: %s",
			s.Rank, strings.Join(slices.Sorted(maps.Keys(s.Config.NCCL)), ", "), p.Name(), reason)
	}
	engine, err := p.Connect(ctx, s)
	return engine, p, err
}

func (c *communicator) buildSecond(ctx context.Context, s *Setup) (Engine, Provider, error) {
	engine, err := c.second.Connect(ctx, s)
	return engine, c.second, err
}

// await returns one of the slots of all ranks, once it has connected.
func (c *communicator) await(ctx context.Context, index int, build builder) (*slot, error) {
	if err := c.probe(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	l := c.link(allRanks)
	c.mu.Unlock()
	s := c.slot(l, index, timeLeft(ctx), build)
	select {
	case <-s.ready:
	case <-ctx.Done():
		if ctx.Err() == context.Canceled { // at a deadline, the connecting itself names who is late
			_ = c.fail(backends.Faultf(backends.ErrAborted, []int{c.Rank()},
				"rank %d gave up connecting: %v", c.Rank(), context.Cause(ctx)))
		}
		<-s.ready
	}
	return s, cmp.Or(s.err, context.Cause(c.life))
}

func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return defaultTimeout
}

func (c *communicator) Connect(ctx context.Context) error {
	_, err := c.await(ctx, 0, c.buildFirst)
	return err
}

func (c *communicator) Connected() bool { return c.settled(allRanks) != nil }
