//go:build !amd64 && !arm64

package quantize

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/kernels"
)

func widen(dst []float32, src []byte, dtype backends.DType)   { kernels.Widen(dst, src, dtype) }
func narrow(dst []byte, src []float32, dtype backends.DType)  { kernels.Narrow(dst, src, dtype) }
func encode(block []byte, values []float32)                   { encodePlain(block, values) }
func addDecoded(sums []float32, block []byte, weight float32) { addDecodedPlain(sums, block, weight) }
func addIfFinite(values, residual []float32)                  { addIfFinitePlain(values, residual) }
func copyFinite(dst, values []float32)                        { copyFinitePlain(dst, values) }
