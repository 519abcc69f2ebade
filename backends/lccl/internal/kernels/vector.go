//go:build amd64 || arm64

package kernels

import "lccl/backends"

//go:generate go run -C gen . -out ../avx_amd64.s -stubs ../avx_amd64.go -pkg kernels
//go:generate go run -C gen ./neon kernels ../neon_arm64

// floatKernels returns the assembly kernels of floats, which have the same names on every CPU.
func floatKernels() *table {
	t := new(table)
	set := func(d backends.DType, sum, avg, premulSum, product, least, greatest Kernel) {
		t[d][backends.Sum], t[d][backends.Avg], t[d][backends.PremulSum] = sum, avg, premulSum
		t[d][backends.Product], t[d][backends.Min], t[d][backends.Max] = product, least, greatest
	}
	set(backends.Float8E4M3,
		sumFloat8E4M3, avgFloat8E4M3, premulSumFloat8E4M3, productFloat8E4M3, minFloat8E4M3, maxFloat8E4M3)
	set(backends.Float8E5M2,
		sumFloat8E5M2, avgFloat8E5M2, premulSumFloat8E5M2, productFloat8E5M2, minFloat8E5M2, maxFloat8E5M2)
	set(backends.Float16, sumFloat16, avgFloat16, premulSumFloat16, productFloat16, minFloat16, maxFloat16)
	set(backends.BFloat16, sumBFloat16, avgBFloat16, premulSumBFloat16, productBFloat16, minBFloat16, maxBFloat16)
	set(backends.Float32, sumFloat32, avgFloat32, premulSumFloat32, productFloat32, minFloat32, maxFloat32)
	set(backends.Float64, sumFloat64, avgFloat64, premulSumFloat64, productFloat64, minFloat64, maxFloat64)

	t[backends.Complex32] = t[backends.Float16]
	t[backends.Complex64] = t[backends.Float32]
	t[backends.Complex128] = t[backends.Float64]
	return t
}
