package nccl

import (
	"fmt"
	"slices"
	"testing"

	"lccl/backends"
	"lccl/backends/internal/devicetest"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

// lacks restates what the documentation says NCCL cannot do.
func lacks(op *backends.Op) bool {
	is := func(dtypes ...backends.DType) bool { return slices.Contains(dtypes, op.DType) }
	isFloat8 := is(backends.Float8E4M3, backends.Float8E5M2)
	if op.Reduce != 0 && (is(backends.Int16, backends.Uint16) || isFloat8 && gpusim.Real()) {
		return true
	}
	switch op.Reduce {
	case backends.BXor:
		return true
	case backends.BAnd, backends.BOr:
		return !is(backends.Bool)
	case backends.Avg, backends.PremulSum:
		return isFloat8 || is(backends.Int8, backends.Uint8, backends.Int32, backends.Uint32, backends.Int64, backends.Uint64)
	default:
		return false
	}
}

// apart makes NCCL take each rank for a host of its own, so that they can share a GPU.
func apart(rank int) []string {
	return []string{fmt.Sprint("NCCL_HOSTID=rank", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_NVLS_ENABLE=0"}
}

func options() devicetest.Options {
	return devicetest.Options{New: New, Doubles: []gpusim.Double{gpusim.Kernels, gpusim.NCCL}, Unsupported: lacks, OwnArithmetic: true}
}

func TestConformance(t *testing.T) {
	const mostRanks = 6
	o := options()
	if gpusim.Real() {
		if count, _ := cuda.Count(); count < mostRanks { // the suite reports a missing driver
			o.Env = apart
		}
	}
	devicetest.Run(t, o)
}

// Across hosts, NCCL itself notices a rank that has gone.
func TestConformanceOnOneGPU(t *testing.T) {
	o := options()
	o.SharedGPU, o.Env, o.Only = true, apart, []string{"Messages", "Abort", "Leaving", "Shrink"}
	devicetest.Run(t, o)
}
