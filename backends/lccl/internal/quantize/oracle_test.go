package quantize

import (
	"encoding/binary"
	"math"

	"lccl/backends"
)

// A format is a float type as IEEE 754 defines it, for tests that share no code with the product.
type format struct {
	dtype                      backends.DType
	exponentBits, fractionBits int
}

var formats = []format{
	{backends.Float16, 5, 10}, {backends.BFloat16, 8, 7}, {backends.Float32, 8, 23}, {backends.Float64, 11, 52},
}

func (f format) size() int { return (1 + f.exponentBits + f.fractionBits) / 8 }
func (f format) bias() int { return 1<<(f.exponentBits-1) - 1 }

// largest and smallest are the extreme magnitudes that both f and float32 have.
func (f format) largest() float64 {
	return min(math.Ldexp(2-math.Ldexp(1, -f.fractionBits), f.bias()), math.MaxFloat32)
}

func (f format) smallest() float64 {
	return max(math.Ldexp(1, 1-f.bias()-f.fractionBits), math.SmallestNonzeroFloat32)
}

// exponent returns the power of two that is the spacing of f's values around v.
func (f format) exponent(v float64) int { return max(math.Ilogb(v), 1-f.bias()) - f.fractionBits }

// pack rounds values to f, at an odd address.
func (f format) pack(values []float64) []byte {
	packed := make([]byte, 1, 1+len(values)*f.size())
	infinity := uint64(1<<f.exponentBits-1) << f.fractionBits
	for _, v := range values {
		bits := infinity
		switch {
		case math.IsNaN(v):
			bits++
		case !math.IsInf(v, 0):
			e := f.exponent(v)
			significand := uint64(math.RoundToEven(math.Ldexp(math.Abs(v), -e)))
			bits = min(bits, uint64(e+f.fractionBits+f.bias()-1)<<f.fractionBits+significand)
		}
		if math.Signbit(v) {
			bits |= 1 << (f.exponentBits + f.fractionBits)
		}
		packed = append(packed, binary.LittleEndian.AppendUint64(nil, bits)[:f.size()]...)
	}
	return packed[1:]
}

func (f format) unpack(packed []byte) []float64 {
	values := make([]float64, len(packed)/f.size())
	for i := range values {
		var word [8]byte
		copy(word[:f.size()], packed[i*f.size():])
		bits := binary.LittleEndian.Uint64(word[:])
		fraction, exponent := bits&(1<<f.fractionBits-1), int(bits>>f.fractionBits)&(1<<f.exponentBits-1)
		switch {
		case exponent == 0:
			values[i] = math.Ldexp(float64(fraction), 1-f.bias()-f.fractionBits)
		case exponent < 1<<f.exponentBits-1:
			values[i] = math.Ldexp(float64(fraction|1<<f.fractionBits), exponent-f.bias()-f.fractionBits)
		case fraction == 0:
			values[i] = math.Inf(1)
		default:
			values[i] = math.NaN()
		}
		if bits>>(f.exponentBits+f.fractionBits) == 1 {
			values[i] = -values[i]
		}
	}
	return values
}

func isFinite(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// bound returns the documented limit on the error of encoding values[i].
func bound(values []float64, i int) float64 {
	var largest float64
	for _, v := range values[i/256*256 : min(i/256*256+256, len(values))] {
		if isFinite(v) {
			largest = max(largest, math.Abs(v))
		}
	}
	return largest*(1.0/252+0x1p-21) + math.SmallestNonzeroFloat32
}
