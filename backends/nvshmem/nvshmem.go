package nvshmem

import (
	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/lccl"
	"lccl/internal/cuda"
)

// New returns the backend. It opens nothing until ranks connect.
//
// Windows of registered memory are those of lccl's own engine. NVSHMEM registers only whole
// allocations of cuMemCreate's, in multiples of its heap's granularity, and with all PEs at once.
func New() backends.DeviceBackend {
	return gpu.WithWindowsOf(gpu.NewBackend(lccl.New(), provider{}), lccl.NewCUDA())
}

type provider struct{}

func (provider) Name() string { return "nvshmem" }

// NeedsAllRanks implements [gpu.AllOrNone]: a pair must not make itself the world.
func (provider) NeedsAllRanks() {}

// Check refuses nothing: lccl's kernels have every reduction.
func (provider) Check(*cuda.Device, *backends.Op) error { return nil }

func unsupportedf(ranks []int, format string, args ...any) error {
	return backends.Faultf(backends.ErrUnsupported, ranks, format, args...)
}
