package kernels

import "lccl/backends"

// A Kernel combines srcs element by element, in order, and writes the result to dst and, if it is
// not nil, to also. It does not allocate, and is safe for concurrent use.
//
// All slices have the same length (a whole number of elements, possibly 0) and any alignment. dst
// and also may each be exactly one of srcs. There is at least one source. factors has one entry per
// source for PremulSum, and is otherwise ignored. Avg divides by len(srcs). The caller guarantees
// all this: vector kernels check no bounds.
type Kernel func(dst, also []byte, srcs [][]byte, factors []float64)

// For returns the fastest kernel this CPU has, or nil if !dtype.Supports(op).
func For(dtype backends.DType, op backends.ReduceOp) Kernel {
	if !dtype.Supports(op) {
		return nil
	}
	return fastest[dtype][op]
}

// A table holds a kernel, or nil, for each type that can be reduced and each op.
type table [backends.Complex128 + 1][backends.PremulSum + 1]Kernel

const plainGo = "plain Go"

var fastest, instructionSet = chooseKernels()

func chooseKernels() (*table, string) {
	chosen, name := vectorKernels()
	for dtype := backends.Bool; dtype <= backends.Complex128; dtype++ {
		for op := backends.Sum; op <= backends.PremulSum; op++ {
			if chosen[dtype][op] == nil && dtype.Supports(op) {
				chosen[dtype][op] = plainKernel(dtype, op)
			}
		}
	}
	return chosen, name
}

// InstructionSet names the best set that For chooses from: "AVX-512", "AVX2", "NEON" or "plain Go".
func InstructionSet() string { return instructionSet }

// HasVectors reports whether this CPU can run the vector kernels of its architecture.
func HasVectors() bool { return instructionSet != plainGo }
