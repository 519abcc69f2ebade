package gpu

import (
	"context"
	"time"

	"lccl/backends"
)

func (c *communicator) Split(ctx context.Context, child backends.Communicator, _ int) (backends.DeviceCommunicator, error) {
	return widen(c.split(ctx, child, c.config))
}

func (c *communicator) split(ctx context.Context, host backends.Communicator, config backends.Config) (child *communicator, err error) {
	if host != nil {
		if child, err = c.attach(host, c.label, config); err != nil {
			return nil, c.fail(err)
		}
	}
	s := c.settled(allRanks)
	if s == nil {
		return child, nil
	}
	ctx, stop := c.whileWell(ctx, timeLeft(ctx))
	defer stop()
	err = s.use(func(e Engine) error {
		splitter, ok := e.(Splitter)
		switch {
		case !ok: // the child connects when it is first used
			return nil
		case child == nil:
			_, err := splitter.Split(ctx, nil)
			return err
		}
		_, err := child.await(ctx, 0, func(ctx context.Context, setup *Setup) (Engine, Provider, error) {
			engine, err := splitter.Split(ctx, setup)
			return engine, s.provider, err
		})
		return err
	})
	if err == nil {
		return child, nil
	}
	if child != nil {
		_ = child.Close() // the failure matters more
		// The ranks that the error names are the child's.
		err = backends.Faultf(backends.ErrAborted, nil, "rank %d could not connect its new group's GPUs: %v", c.Rank(), err)
	}
	return nil, c.fail(err)
}

func (c *communicator) Shrunk(host backends.Communicator, members []int) (backends.DeviceCommunicator, error) {
	return widen(c.shrunk(host, members))
}

func (c *communicator) shrunk(host backends.Communicator, members []int) (*communicator, error) {
	child, err := c.attach(host, c.label, c.config)
	if err != nil {
		return nil, err
	}
	_ = c.fail(backends.ErrAborted) // the host has failed already
	if s := c.settled(allRanks); s != nil {
		if engine := s.take(); engine != nil {
			child.predecessor = &Predecessor{Engine: engine, Members: members}
		}
	}
	return child, nil
}

// Shrink implements [backends.Shrinker].
func (c *communicator) Shrink(ctx context.Context, excluded []int, patience time.Duration) (backends.Shrunk, error) {
	shrunk, err := c.host.(backends.Shrinker).Shrink(ctx, excluded, patience)
	if err != nil {
		return shrunk, err
	}
	made, err := takeOver(ctx, []backends.Communicator{shrunk.Communicator}, func(context.Context, int) (*communicator, error) {
		return c.shrunk(shrunk.Communicator, shrunk.Members)
	})
	if err != nil {
		return backends.Shrunk{}, err
	}
	shrunk.Communicator = made[0]
	return shrunk, nil
}
