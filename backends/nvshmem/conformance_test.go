package nvshmem_test

import (
	"testing"

	"lccl/backends/internal/devicetest"
	"lccl/backends/nvshmem"
	"lccl/internal/gpusim"
)

var doubles = []gpusim.Double{gpusim.Kernels, gpusim.NVSHMEM}

// With this reserve a slot has 3,328 bytes in a group of three, of which 16 are its header.
const smallReserve = "LCCL_NVSHMEM_RESERVE_MB=1"

func conformance(only ...string) devicetest.Options {
	return devicetest.Options{
		New: nvshmem.New, Doubles: doubles, OneWorld: true, Windows: true, Thresholds: []int{3312, 3328, 3 * 3328}, Only: only,
		Env: func(int) []string { return []string{smallReserve, overLoopback} },
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	devicetest.Run(t, conformance())
}

// A box has 16 KiB, which is 5,456 bytes for each rank of three.
func TestConformanceOfNativeCollectives(t *testing.T) {
	t.Parallel()
	o := conformance("EveryKind", "EveryReduction", "Thresholds", "RandomPrograms", "Mismatches", "Awaited", "Abort", "Leaving")
	o.OwnArithmetic, o.Thresholds = true, []int{5456, 16 << 10}
	o.Env = everywhere(smallReserve, overLoopback, native)
	devicetest.Run(t, o)
}

func TestConformanceOnOneGPUWithoutMPS(t *testing.T) {
	o := conformance("EveryKind", "KnownAnswers", "Messages", "Windows")
	o.SharedGPU, o.RegisteredWindows = true, true
	devicetest.Run(t, o)
}

func TestConformanceAcrossNodes(t *testing.T) {
	gpusim.Need(t)
	o := conformance("EveryKind", "RandomPrograms", "SingleMessages")
	o.Env = func(rank int) []string { return append(onTwoNodes(rank), smallReserve) }
	devicetest.Run(t, o)
}
