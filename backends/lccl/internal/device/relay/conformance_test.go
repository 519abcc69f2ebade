package relay_test

import (
	"context"
	"testing"

	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/backends/internal/devicetest"
	"lccl/backends/internal/gpu"
	"lccl/backends/lccl"
	"lccl/backends/lccl/internal/device/relay"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A provider has the relay run everything.
type provider func(context.Context, *gpu.Setup) (gpu.Engine, error)

func (provider) Name() string                           { return "lccl" }
func (provider) Check(*cuda.Device, *backends.Op) error { return nil }

func (p provider) Connect(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) { return p(ctx, s) }

func TestConformanceAcrossHosts(t *testing.T) {
	devicetest.Run(t, devicetest.Options{
		New:        func() backends.DeviceBackend { return gpu.NewBackend(lccl.New(), provider(relay.ConnectTiny)) },
		Doubles:    []gpusim.Double{gpusim.Kernels},
		Thresholds: []int{32, relay.TinyArea},
		Host:       func(rank, _ int) int { return rank % 2 },
	})
}
