package main

import (
	"math"
	"strings"
)

// These are package quantize's.
const (
	blockLen  = 256
	scaleSize = 4
	maxCode   = 126
)

const (
	stepLen      = 16 // elements: four vectors of float32
	infinityBits = 0x7f80_0000
	// The general registers of a block's kernel: its two slices, and the steps that are left.
	firstSlice, secondSlice, stepsLeft = "R0", "R1", "R2"
)

// quantizeKernels emits the steps of package quantize for one whole block.
func quantizeKernels() {
	for _, f := range []format{float16(), bfloat16(), native("Float32", 4, singles), native("Float64", 8, doubles)} {
		if f.size != 4 {
			widenKernel(f)
		}
		narrowKernel(f)
	}
	encodeKernel()
	addDecodedKernel()
	finiteKernels()
}

// blockKernel starts a function whose parameters are two slices, and then any float32s.
func blockKernel(name string, parameters ...string) {
	function(name, strings.Join(parameters, ", "), 2*sliceHeaderSize+4*len(parameters[2:]))
	for i, register := range []string{firstSlice, secondSlice} {
		line("MOVD %s_base+%d(FP), %s", strings.Fields(parameters[i])[0], i*sliceHeaderSize, register)
	}
}

// eachStep emits a loop over a block, n elements at a time.
func eachStep(name string, n int, step func()) {
	line("MOVD $%d, %s", blockLen/n, stepsLeft)
	label(name)
	step()
	line("SUB $1, %s", stepsLeft)
	line("CBNZ %s, %s", stepsLeft, name)
}

// next reads n bytes at address, and moves that past them.
func next(to vector, address string, n int) { line("VLD1.P %d(%s), %s", n, address, list(to, n)) }

// put writes n bytes to the first slice, and moves past them.
func put(from vector, n int) { line("VST1.P %s, %d(%s)", list(from, n), n, firstSlice) }

func widenKernel(f format) {
	blockKernel("widen"+f.name, "dst []float32", "src []byte")
	f.loadConstants()
	eachStep("widen", 8, func() {
		next(elements, secondSlice, 8*f.size)
		if f.size == 2 {
			f.widen(accs, elements)
		} else {
			for i := range vector(2) {
				set(accs+i, "VFCVTN", doubles, elements+2*i)
				set(accs+i, "VFCVTN2", doubles, elements+2*i+1)
			}
		}
		put(accs, 8*4)
	})
	line("RET")
}

func narrowKernel(f format) {
	blockKernel("narrow"+f.name, "dst []byte", "src []float32")
	f.loadConstants()
	eachStep("narrow", 8, func() {
		if f.size == 8 {
			next(values, secondSlice, 8*4)
			for i := range vector(2) {
				set(accs+2*i, "VFCVTL", singles, values+i)
				set(accs+2*i+1, "VFCVTL2", singles, values+i)
			}
		} else {
			next(accs, secondSlice, 8*4)
		}
		for i := range vector(8 * f.size / vectorBytes) {
			f.narrow(elements+i, accs+i)
		}
		put(elements, 8*f.size)
	})
	line("RET")
}

// encodeKernel needs no test for the reserved codes. Clamping gives an infinity its code and lets a
// NaN through, which FMAXNM then replaces.
func encodeKernel() {
	var f format
	number := func(v float32) vector { return f.constant(math.Float32bits(v)) }
	infinities, magnitudes, zeros, ones := f.constant(infinityBits), f.constant(math.MaxInt32), number(0), number(1)
	steps, highest, lowest, nanCode := number(maxCode), number(maxCode+1), number(-maxCode-1), number(-maxCode-2)
	blockKernel("encodeVector", "block []byte", "values []float32")
	f.loadConstants()

	line("MOVD %s, %s", secondSlice, address)
	set(scale, "VORR", bytes, zeros, zeros)
	eachStep("measure", stepLen, func() {
		next(values, address, stepLen*4)
		for v := values; v < values+4; v++ {
			set(v, "VAND", bytes, v, magnitudes)
			set(temp, "VCMHI", singles, infinities, v)
			set(v, "VAND", bytes, v, temp)
			set(scale, "VUMAX", singles, scale, v)
		}
	})
	set(scale, "VUMAXV", singles, scale)
	line("VDUP %v.S[0], %[1]v.S4", scale)
	set(temp, "VCMEQ", singles, scale, zeros)
	set(scale, "VBIT", bytes, ones, temp)
	line("FMOVS.P F%d, %d(%s)", scale, scaleSize, firstSlice)

	eachStep("encode", stepLen, func() {
		next(values, secondSlice, stepLen*4)
		for v := values; v < values+4; v++ {
			set(v, "VFDIV", singles, v, scale)
			set(v, "VFMUL", singles, v, steps)
			set(v, "VFMIN", singles, v, highest)
			set(v, "VFMAX", singles, v, lowest)
			set(v, "VFMAXNM", singles, v, nanCode)
			set(v, "VFCVTNS", singles, v)
		}
		set(values, "VUZP1", halves, values, values+1)
		set(values+2, "VUZP1", halves, values+2, values+3)
		set(values, "VUZP1", bytes, values, values+2)
		put(values, stepLen)
	})
	line("RET")
}

// addDecodedKernel puts each code in the top byte of a lane. There its sign is a float32's, and it
// converts as a fixed-point number.
func addDecodedKernel() {
	var f format
	zeros, infinities, nanCodes := f.constant(0), f.constant(infinityBits), f.constant(0x80<<24)
	unit, maxCodes := f.constant(math.Float32bits(float32(1)/maxCode)), f.constant(math.Float32bits(maxCode))
	blockKernel("addDecodedVector", "sums []float32", "block []byte", "weight float32")
	f.loadConstants()
	weight, decoded := values+4, values+5
	line("FMOVS weight+%d(FP), F%d", 2*sliceHeaderSize, weight)
	line("FMOVS.P %d(%s), F%d", scaleSize, secondSlice, scale)
	line("VDUP %v.S[0], %[1]v.S4", weight)
	line("VDUP %v.S[0], %[1]v.S4", scale)
	eachStep("decode", stepLen, func() {
		next(elements, secondSlice, stepLen)
		load(accs, firstSlice, stepLen*4)
		set(elements+1, "VZIP2", bytes, zeros, elements)
		set(elements, "VZIP1", bytes, zeros, elements)
		for i := range vector(4) {
			code, reserved, nan := values+i, temp, temp+1
			set(code, []string{"VZIP1", "VZIP2"}[i%2], halves, zeros, elements+i/2)
			set(decoded, "VSCVTF24", singles, code)
			set(reserved, "VFACGT", singles, decoded, maxCodes)
			set(decoded, "VFMUL", singles, decoded, unit)
			set(decoded, "VFMUL", singles, decoded, scale)

			set(nan, "VCMEQ", singles, code, nanCodes)
			set(code, "VORR", bytes, code, infinities)
			set(code, "VORR", bytes, code, nan)
			set(decoded, "VBIT", bytes, code, reserved)

			set(decoded, "VFMUL", singles, decoded, weight)
			set(accs+i, "VFADD", singles, accs+i, decoded)
		}
		put(accs, stepLen*4)
	})
	line("RET")
}

func finiteKernels() {
	var f format
	infinities := f.constant(infinityBits)

	blockKernel("addIfFiniteVector", "values []float32", "residual []float32")
	f.loadConstants()
	eachStep("add", stepLen, func() {
		load(accs, firstSlice, stepLen*4)
		next(values, secondSlice, stepLen*4)
		for i := range vector(4) {
			set(values+i, "VFADD", singles, accs+i, values+i)
			set(temp, "VFACGT", singles, infinities, values+i)
			set(accs+i, "VBIT", bytes, values+i, temp)
		}
		put(accs, stepLen*4)
	})
	line("RET")

	blockKernel("copyFiniteVector", "dst []float32", "values []float32")
	f.loadConstants()
	eachStep("copy", stepLen, func() {
		next(values, secondSlice, stepLen*4)
		for v := values; v < values+4; v++ {
			set(temp, "VFACGT", singles, infinities, v)
			set(v, "VAND", bytes, v, temp)
		}
		put(values, stepLen*4)
	})
	line("RET")
}
