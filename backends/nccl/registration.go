package nccl

import (
	"strconv"
	"sync"

	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/cuda"
)

const graphRegister = "NCCL_GRAPH_REGISTER"

// captureRefusal is decided once, since the environment then has our value as if it were the user's.
var captureRefusal = sync.OnceValue(forbidRegistration)

// forbidRegistration keeps NCCL from registering the buffers of graphs, unless the user has asked for that, or else
// refuses to capture. A peer writes straight into a registered buffer, as much as it has itself, so ranks that replayed
// different graphs would write beyond one. Otherwise each rank's kernel alone writes its outputs, by its own count.
//
// NCCL reads the variable at the process's first capture, which may have been another library's.
func forbidRegistration() error {
	library, err := libnccl.Load()
	if err != nil {
		return err
	}
	setting := cuda.Getenv(graphRegister)
	if value, err := strconv.ParseInt(setting, 0, 64); err == nil && value != 0 {
		return nil
	}
	cuda.DefaultEnv(graphRegister, "0")
	const advice = "start the job with " + graphRegister + "=0, or with 1 to accept that ranks which replay different graphs can write beyond a buffer"
	switch registers, err := library.RegistersGraphs(); {
	case registers:
		return unsupportedf("NCCL registers the buffers of CUDA graphs, as it does once PyTorch's own NCCL backend has captured one: %s", advice)
	case err != nil && setting == "":
		return unsupportedf("lccl cannot tell whether NCCL registers the buffers of CUDA graphs (%v): %s", err, advice)
	default:
		return nil
	}
}
