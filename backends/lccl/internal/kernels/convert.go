package kernels

import (
	"math"

	"lccl/backends"
)

// Widen fills dst with the first elements of src, which are float16, bfloat16, float32 or float64.
// Only float64 is rounded, to nearest. It is plain Go.
func Widen(dst []float32, src []byte, dtype backends.DType) {
	switch dtype {
	case backends.Float16:
		widen(float16, dst, elements[uint16](src))
	case backends.BFloat16:
		widen(bfloat16, dst, elements[uint16](src))
	case backends.Float32:
		copy(dst, elements[float32](src))
	default:
		convert(dst, elements[float64](src)[:len(dst)], math.Float32frombits(math.MaxUint32))
	}
}

// Narrow is the inverse of Widen: it writes all of src to dst, rounded to nearest, ties to even.
func Narrow(dst []byte, src []float32, dtype backends.DType) {
	switch dtype {
	case backends.Float16:
		narrow(float16, elements[uint16](dst), src)
	case backends.BFloat16:
		narrow(bfloat16, elements[uint16](dst), src)
	case backends.Float32:
		convert(elements[float32](dst), src, math.Float32frombits(math.MaxUint32))
	default:
		convert(elements[float64](dst), src, math.Float64frombits(math.MaxUint64))
	}
}

func convert[To, From float](dst []To, src []From, nan To) {
	dst = dst[:len(src)]
	for i, v := range src {
		dst[i] = To(v)
		if math.IsNaN(float64(v)) {
			dst[i] = nan
		}
	}
}
