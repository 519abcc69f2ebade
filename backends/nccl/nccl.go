package nccl

import (
	"cmp"
	"strconv"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/lccl"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/cuda"
)

// New returns the backend. It does not look for NCCL or a GPU yet.
func New() backends.DeviceBackend { return gpu.NewBackend(lccl.New(), provider{}) }

type provider struct{}

func (provider) Name() string { return "nccl" }

// AbortSpoilsPeers implements [gpu.Spoiler]: an aborted kernel skips its copies, but still says that it has made them.
func (provider) AbortSpoilsPeers() {}

// TakesNCCLConfig implements [gpu.Configurable].
func (provider) TakesNCCLConfig() {}

func (provider) Check(device *cuda.Device, op *backends.Op) error {
	if op.Reduce == 0 {
		return nil
	}
	if why := cmp.Or(refusal(op.DType, op.Reduce, device), indeterminacy(op)); why != "" {
		return unsupportedf("NCCL cannot reduce %v with %v: %s", op.DType, op.Reduce, why)
	}
	return nil
}

// firstToShareGPUs is the first version that knows NCCL_MULTI_RANK_GPU_ENABLE.
const firstToShareGPUs libnccl.Version = 23000

func (provider) Objection(s *gpu.Setup) error {
	library, err := libnccl.Load()
	if err != nil {
		return err
	}
	if library.Version >= firstToShareGPUs && isOn(s, "NCCL_MULTI_RANK_GPU_ENABLE") {
		return nil
	}
	me := s.Peers[s.Rank]
	for r, peer := range s.Peers {
		// NCCL takes processes that differ in NCCL_HOSTID to be on different hosts. If they do not differ, it says so itself.
		excused := peer.Process != me.Process && s.Config.Getenv("NCCL_HOSTID") != ""
		if r != s.Rank && peer.UUID == me.UUID && !excused {
			return unsupportedf("ranks %d and %d share a GPU, which NCCL refuses: give each its own, or set LCCL_CUDA_BACKEND=lccl",
				min(r, s.Rank), max(r, s.Rank))
		}
	}
	return nil
}

// isOn reads one of NCCL's own switches.
func isOn(s *gpu.Setup, name string) bool {
	value, err := strconv.ParseInt(s.Config.Getenv(name), 0, 64)
	return err == nil && value != 0
}

func unsupportedf(format string, args ...any) error {
	return backends.Faultf(backends.ErrUnsupported, nil, format, args...)
}
