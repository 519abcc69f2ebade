package main

import "math"

// A format converts one vector of elements to and from its accumulators, which are consecutive
// registers. Each conversion may overwrite its input, and the temps.
type format struct {
	name      string
	size      int
	lanes     arrangement // of an accumulator
	constants []uint32    // for the registers from constants on
	widen     func(to, from vector)
	narrow    func(to, from vector)
}

var formats = []format{
	float8E4M3(), float8E5M2(), float16(), bfloat16(), native("Float32", 4, singles), native("Float64", 8, doubles),
}

// every16 times a 16-bit value is the pattern that has it in each half.
const every16 = 0x0001_0001

// constant returns a register that will have pattern in every 32 bits.
func (f *format) constant(pattern uint32) vector {
	f.constants = append(f.constants, pattern)
	return constants + vector(len(f.constants)-1)
}

func (f *format) loadConstants() {
	for i, pattern := range f.constants {
		line("MOVD $0x%08x, %s", pattern, scratch)
		line("VDUP %s, %v.S4", scratch, constants+vector(i))
	}
}

// fillNaNs copies floats, with all the bits of each NaN set.
func fillNaNs(to, from vector, lanes arrangement) {
	set(temp, "VFCMEQ", lanes, from, from)
	set(to, "VORN", bytes, from, temp)
}

// native is the format of elements that are their own accumulators, and so have no widen.
func native(name string, size int, lanes arrangement) format {
	return format{name: name, size: size, lanes: lanes, narrow: func(to, from vector) { fillNaNs(to, from, lanes) }}
}

func fromFloat16(to, from vector) {
	set(to+1, "VFCVTL2", halves, from)
	set(to, "VFCVTL", halves, from)
}

func toFloat16(to, from vector) {
	set(to, "VFCVTN", singles, from)
	set(to, "VFCVTN2", singles, from+1)
}

func float16() format {
	return format{name: "Float16", size: 2, lanes: singles, widen: fromFloat16, narrow: func(to, from vector) {
		fillNaNs(from, from, singles) // Narrowing keeps a NaN's sign and the top of its payload.
		fillNaNs(from+1, from+1, singles)
		toFloat16(to, from)
	}}
}

// A bfloat16 is the high half of a float32. The arithmetic is that of the amd64 kernels.
func bfloat16() format {
	f := format{name: "BFloat16", size: 2, lanes: singles}
	zeros, ones := f.constant(0), f.constant(every16)
	signs, infinities := f.constant(0x8000*every16), f.constant(0x7f80*every16)
	f.widen = func(to, from vector) {
		set(to, "VZIP1", halves, zeros, from)
		set(to+1, "VZIP2", halves, zeros, from)
	}
	f.narrow = func(kept, from vector) {
		dropped, even, nan := temp, temp+1, temp+1
		set(kept, "VUZP2", halves, from, from+1)
		set(dropped, "VUZP1", halves, from, from+1)
		set(even, "VBIC", bytes, ones, kept)
		set(dropped, "VUQSUB", halves, dropped, even)
		set(nan, "VBIC", bytes, kept, signs)
		set(nan, "VCMHI", halves, nan, infinities)
		shift(kept, "VUSRA", dropped, 15)
		set(kept, "VORR", bytes, kept, nan)
	}
	return f
}

// An E5M2 is the high byte of a float16.
func float8E5M2() format {
	f := format{name: "Float8E5M2"}
	f.byWayOfFloat16(fromFloat16, func(vector) {}, func(_, _ vector) {})
	return f
}

// An E4M3, with a 0 put in front of its exponent, is the float16 of 1/256 of its value. That holds
// for subnormals too, but not for its NaN.
func float8E4M3() format {
	f := format{name: "Float8E4M3"}
	ratio, limits := f.constant(math.Float32bits(256)), f.constant(0x7e00*every16)
	inverse := f.constant(math.Float32bits(1.0 / 256))
	widen := func(to, from vector) {
		magnitude, nan := temp, temp+1
		shift(magnitude, "VSHL", from, 1)
		shift(magnitude, "VUSHR", magnitude, 1)
		set(nan, "VCMHI", halves, magnitude, limits)
		shift(from, "VSRI", magnitude, 1) // This keeps the sign.
		set(from, "VORR", bytes, from, nan)
		fromFloat16(to, from)
		set(to, "VFMUL", singles, to, ratio)
		set(to+1, "VFMUL", singles, to+1, ratio)
	}
	scaleDown := func(acc vector) { set(acc, "VFMUL", singles, acc, inverse) }
	saturate := func(v, doubled vector) {
		set(doubled, "VUMIN", halves, doubled, limits)
		shift(doubled, "VSHL", doubled, 1)
		shift(v, "VSRI", doubled, 1)
	}
	f.byWayOfFloat16(widen, scaleDown, saturate)
	return f
}

// byWayOfFloat16 completes an 8-bit format. widen gets elements in the high bytes of halves. On the
// way back, prepare sees each accumulator, and align makes each float16 an element in the high byte,
// with what is to be rounded off below it. align is also given twice the float16s' magnitudes.
func (f *format) byWayOfFloat16(widen func(to, from vector), prepare func(acc vector), align func(v, doubled vector)) {
	// Rounding twice would be wrong, so a float32 is first cut to 5 fraction bits, of which the last
	// says whether anything was lost. Wherever the result is not 0 anyway, a float16 holds that exactly.
	zeros, cutBits := f.constant(0), f.constant(1<<18-1)
	lastBits, underHalf := f.constant(0x0100*every16), f.constant(0x7f*every16)
	doubledInfinities := f.constant(2 * 0x7c00 * every16)

	f.size, f.lanes = 1, singles
	f.widen = func(to, from vector) {
		set(to, "VZIP1", bytes, zeros, from)
		set(to+2, "VZIP2", bytes, zeros, from)
		widen(to, to)
		widen(to+2, to+2)
	}
	f.narrow = func(to, from vector) {
		for acc := from; acc < from+4; acc++ {
			prepare(acc)
			set(temp, "VAND", bytes, acc, cutBits)
			set(temp, "VADD", singles, temp, cutBits)
			set(acc, "VORR", bytes, acc, temp)
			set(acc, "VBIC", bytes, acc, cutBits)
		}
		for _, v := range []vector{from, from + 2} {
			doubled, odd, nan := temp, temp, temp+1
			toFloat16(v, v)
			shift(doubled, "VSHL", v, 1)
			set(nan, "VCMHI", halves, doubled, doubledInfinities)
			align(v, doubled)
			set(odd, "VAND", bytes, v, lastBits)
			set(v, "VADD", halves, v, underHalf)
			shift(v, "VUSRA", odd, 8)
			set(v, "VORR", bytes, v, nan)
		}
		set(to, "VUZP2", bytes, from, from+2)
	}
}
