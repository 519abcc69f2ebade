package gpu

import (
	"context"

	"lccl/backends"
	"lccl/backends/internal/connecting"
)

// A backend's ids, and its life, are those of the host's engine that it embeds.
type backend struct {
	backends.Collectives
	policy
}

// A policy says which provider serves what.
type policy struct {
	name  string
	first Provider
	// second, if set, has the windows that first cannot have.
	second Provider
	// lenient gives second the placements and operations that first cannot serve, too.
	lenient bool
}

// NewBackend returns the backend whose engines are provider's. It takes over host, which is lccl's own engine.
func NewBackend(host backends.Collectives, provider Provider) backends.DeviceBackend {
	return &backend{host, policy{name: provider.Name(), first: provider}}
}

// WithWindowsOf returns first, with second for the windows that it cannot have. Both come from [NewBackend].
func WithWindowsOf(first, second backends.DeviceBackend) backends.DeviceBackend {
	b := *first.(*backend)
	b.second = second.(*backend).first
	return &b
}

// Prefer returns a backend that is first where that can serve, and otherwise second.
func Prefer(name string, first, second backends.DeviceBackend) backends.DeviceBackend {
	b := WithWindowsOf(first, second).(*backend)
	b.name, b.lenient = name, true
	return b
}

func (p policy) Attach(host backends.Communicator, name string, config backends.Config) (backends.DeviceCommunicator, error) {
	return widen(p.attach(host, name, config))
}

// widen keeps a nil pointer out of the interface.
func widen(c *communicator, err error) (backends.DeviceCommunicator, error) {
	if c == nil {
		return nil, err
	}
	return c, err
}

func (b *backend) NewCommunicators(
	ctx context.Context, clique backends.Clique, ranks []backends.LocalRank,
) ([]backends.Communicator, error) {
	hosts, err := b.Collectives.NewCommunicators(ctx, clique, ranks)
	if err != nil {
		return nil, err
	}
	return takeOver(ctx, hosts, func(_ context.Context, i int) (*communicator, error) {
		return b.attach(hosts[i], "", ranks[i].Config)
	})
}

func (b *backend) SplitCommunicators(ctx context.Context, splits []backends.Split) ([]backends.Communicator, error) {
	onHost := make([]backends.Split, len(splits))
	for i, s := range splits {
		parent, ours := s.Parent.(*communicator)
		if !ours {
			return nil, backends.Faultf(backends.ErrInvalid, nil, "a split needs a communicator of this backend")
		}
		onHost[i], onHost[i].Parent = s, parent.host
	}
	hosts, err := b.Collectives.SplitCommunicators(ctx, onHost)
	if err != nil {
		return nil, err
	}
	return takeOver(ctx, hosts, func(ctx context.Context, i int) (*communicator, error) {
		parent := splits[i].Parent.(*communicator)
		config := parent.config
		config.MaxChannels = splits[i].Config.MaxChannels
		return parent.split(ctx, hosts[i], config)
	})
}

// takeOver makes a communicator that owns each host: all, or none.
func takeOver(
	ctx context.Context, hosts []backends.Communicator, build func(ctx context.Context, i int) (*communicator, error),
) ([]backends.Communicator, error) {
	return connecting.AllOrNone(ctx, len(hosts), func(ctx context.Context, i int) (backends.Communicator, error) {
		c, err := build(ctx, i)
		if c == nil {
			return hosts[i], err
		}
		c.ownsHost = true
		return c, err
	})
}
