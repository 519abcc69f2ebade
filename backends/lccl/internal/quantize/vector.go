//go:build amd64 || arm64

package quantize

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/kernels"
)

//go:generate go run -C ../kernels/gen . -out ../../quantize/avx_amd64.s -stubs ../../quantize/avx_amd64.go -pkg quantize quantize
//go:generate go run -C ../kernels/gen ./neon quantize ../../quantize/neon_arm64

// vectorLen is the one length that goes to the vector kernels. They take only whole blocks, and check
// no bounds: the callers of this file's functions cut every slice to its exact length.
var vectorLen = -1

func init() {
	if kernels.HasVectors() {
		vectorLen = Block
	}
}

func widen(dst []float32, src []byte, dtype backends.DType) {
	switch {
	case len(dst) != vectorLen || dtype == backends.Float32:
		kernels.Widen(dst, src, dtype)
	case dtype == backends.Float16:
		widenFloat16(dst, src)
	case dtype == backends.BFloat16:
		widenBFloat16(dst, src)
	case dtype == backends.Float64:
		widenFloat64(dst, src)
	}
}

func narrow(dst []byte, src []float32, dtype backends.DType) {
	switch {
	case len(src) != vectorLen:
		kernels.Narrow(dst, src, dtype)
	case dtype == backends.Float16:
		narrowFloat16(dst, src)
	case dtype == backends.BFloat16:
		narrowBFloat16(dst, src)
	case dtype == backends.Float32:
		narrowFloat32(dst, src)
	case dtype == backends.Float64:
		narrowFloat64(dst, src)
	}
}

func encode(block []byte, values []float32) {
	if len(values) == vectorLen {
		encodeVector(block, values)
	} else {
		encodePlain(block, values)
	}
}

func addDecoded(sums []float32, block []byte, weight float32) {
	if len(sums) == vectorLen {
		addDecodedVector(sums, block, weight)
	} else {
		addDecodedPlain(sums, block, weight)
	}
}

func addIfFinite(values, residual []float32) {
	if len(values) == vectorLen {
		addIfFiniteVector(values, residual)
	} else {
		addIfFinitePlain(values, residual)
	}
}

func copyFinite(dst, values []float32) {
	if len(values) == vectorLen {
		copyFiniteVector(dst, values)
	} else {
		copyFinitePlain(dst, values)
	}
}
