package quantize

import (
	"encoding/binary"
	"math"
)

// The codes.
const (
	maxCode      = 126
	infinityCode = 127
	nanCode      = -128
)

const (
	// unit times maxCode rounds to exactly 1. So a block's largest magnitude is decoded exactly, and
	// no finite element is decoded as an infinity.
	unit = float32(1) / maxCode
	// rounder is a float32 whose neighbours are 1 apart: adding it rounds to an integer, ties to even.
	rounder = 3 << 22

	infinityBits = 0x7f80_0000
)

// magnitude returns the bits of |v|. They are in the order of the values, with NaNs last.
func magnitude(v float32) uint32 { return math.Float32bits(v) &^ (1 << 31) }

func finite(v float32) bool { return magnitude(v) < infinityBits }

// encodePlain writes the block that stands for values.
func encodePlain(block []byte, values []float32) {
	var largest uint32
	for _, v := range values {
		if finite(v) {
			largest = max(largest, magnitude(v))
		}
	}
	if largest == 0 { // 0/0 would be NaN
		largest = math.Float32bits(1)
	}
	binary.LittleEndian.PutUint32(block, largest)
	scale, codes := math.Float32frombits(largest), block[scaleSize:][:len(values)]
	for i, v := range values {
		var code int8
		switch {
		case finite(v):
			// A tiny scale has no reciprocal to multiply by. The conversion forbids a fused multiply-add.
			code = int8(float32(v/scale*maxCode) + rounder - rounder)
		case v > 0:
			code = infinityCode
		case v < 0:
			code = -infinityCode
		default:
			code = nanCode
		}
		codes[i] = byte(code)
	}
}

// addDecodedPlain adds weight times the block's elements to sums.
func addDecodedPlain(sums []float32, block []byte, weight float32) {
	scale := math.Float32frombits(binary.LittleEndian.Uint32(block))
	for i, code := range block[scaleSize:][:len(sums)] {
		var v float32
		switch code := int8(code); code {
		case infinityCode, -infinityCode:
			v = float32(math.Inf(int(code)))
		case nanCode:
			v = float32(math.NaN())
		default:
			v = float32(code) * unit * scale
		}
		sums[i] += float32(v * weight) // The conversion forbids a fused multiply-add.
	}
}

// addIfFinitePlain adds residual to values, wherever the sum is finite.
func addIfFinitePlain(values, residual []float32) {
	for i, r := range residual[:len(values)] {
		if sum := values[i] + r; finite(sum) {
			values[i] = sum
		}
	}
}

// copyFinitePlain copies values to dst, with 0 for those that are not finite.
func copyFinitePlain(dst, values []float32) {
	for i, v := range values[:len(dst)] {
		if !finite(v) {
			v = 0
		}
		dst[i] = v
	}
}
