package main

import (
	"math"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These are package quantize's.
const (
	blockLen  = 256
	scaleSize = 4
	maxCode   = 126
)

const (
	lanes        = int(avx2) / 4 // of float32
	infinityBits = 0x7f80_0000
)

// quantizeKernels emits the steps of package quantize for one whole block, with AVX2 alone.
func quantizeKernels() {
	conversions()
	blockKernel("encodeVector", "block []byte, values []float32", encode)
	blockKernel("addDecodedVector", "sums []float32, block []byte, weight float32", addDecoded)
	blockKernel("addIfFiniteVector", "values, residual []float32", func(values, residual elements) {
		isFinite := finiteFinder()
		eachStep("add", lanes, func(at reg.Register) {
			v, sum := load(values(at, 4), int(avx2)), asm.YMM()
			asm.VADDPS(residual(at, 4), v, sum)
			finite, _ := isFinite(sum)
			asm.VBLENDVPS(finite, sum, v, v)
			asm.VMOVDQU(v, values(at, 4))
		})
	})
	blockKernel("copyFiniteVector", "dst, values []float32", func(dst, values elements) {
		isFinite := finiteFinder()
		eachStep("copy", lanes, func(at reg.Register) {
			v := load(values(at, 4), int(avx2))
			finite, _ := isFinite(v)
			asm.VPAND(finite, v, v)
			asm.VMOVDQU(v, dst(at, 4))
		})
	})
}

// elements gives the address of a slice's element, if they have that size. A nil index is 0.
type elements func(index reg.Register, size uint8) operand.Mem

// blockKernel emits a function whose first two parameters are slices.
func blockKernel(name, parameters string, body func(first, second elements)) {
	asm.TEXT(name, asm.NOSPLIT, "func("+parameters+")")
	asm.Pragma("noescape")
	slice := func(i int) elements {
		base := asm.Load(asm.ParamIndex(i).Base(), asm.GP64())
		return func(index reg.Register, size uint8) operand.Mem {
			return operand.Mem{Base: base, Index: index, Scale: size}
		}
	}
	body(slice(0), slice(1))
	asm.VZEROUPPER()
	asm.RET()
}

// eachStep emits a loop over a block, n elements at a time.
func eachStep(label string, n int, step func(at reg.Register)) {
	at := asm.GP64()
	asm.XORQ(at, at)
	asm.Label(label)
	step(at)
	asm.ADDQ(operand.U8(n), at)
	asm.CMPQ(at, operand.U32(blockLen))
	asm.JB(operand.LabelRef(label))
}

func everyLane(v float32) vector { return avx2.constant(uint64(math.Float32bits(v)) * every32) }

// finiteFinder returns a step that gives the mask of the finite float32s, and all their magnitudes.
func finiteFinder() func(v operand.Op) (finite, magnitude vector) {
	magnitudes, infinities := avx2.constant(math.MaxInt32*every32), avx2.constant(infinityBits*every32)
	return func(v operand.Op) (finite, magnitude vector) {
		finite, magnitude = asm.YMM(), asm.YMM()
		asm.VPAND(v, magnitudes, magnitude)
		asm.VPCMPGTD(magnitude, infinities, finite)
		return finite, magnitude
	}
}

func conversions() {
	widen := func(name string, size uint8, step func(from operand.Mem, to vector)) {
		blockKernel("widen"+name, "dst []float32, src []byte", func(dst, src elements) {
			eachStep("widen", lanes, func(at reg.Register) {
				v := asm.YMM()
				step(src(at, size), v)
				asm.VMOVDQU(v, dst(at, 4))
			})
		})
	}
	widen("Float16", 2, func(from operand.Mem, to vector) { asm.VCVTPH2PS(from, to) })
	widen("BFloat16", 2, func(from operand.Mem, to vector) {
		asm.VPMOVZXWD(from, to)
		asm.VPSLLD(operand.U8(16), to, to)
	})
	widen("Float64", 8, func(from operand.Mem, to vector) {
		high := asm.XMM()
		asm.VCVTPD2PSY(from, to.AsX())
		asm.VCVTPD2PSY(from.Offset(int(avx2)), high)
		asm.VINSERTI128(highHalf, high, to, to)
	})

	// Each step makes one vector of the narrowed elements.
	narrow := func(name string, size uint8, prepare func() func(accs []vector) vector) {
		blockKernel("narrow"+name, "dst []byte, src []float32", func(dst, src elements) {
			pack := prepare()
			eachStep("narrow", int(avx2)/int(size), func(at reg.Register) {
				accs := []vector{asm.YMM()}
				if size == 8 {
					asm.VCVTPS2PD(src(at, 4), accs[0])
				} else {
					asm.VMOVDQU(src(at, 4), accs[0])
				}
				if size == 2 {
					accs = append(accs, load(src(at, 4).Offset(int(avx2)), int(avx2)))
				}
				asm.VMOVDQU(pack(accs), dst(at, size))
			})
		})
	}
	narrow("Float16", 2, func() func([]vector) vector { return float16(avx2).pack })
	narrow("BFloat16", 2, func() func([]vector) vector {
		pack := bfloat16(avx2).pack
		return func(accs []vector) vector { return pack(evenAndOdd(accs[0], accs[1])) }
	})
	narrow("Float32", 4, func() func([]vector) vector { return single.native(avx2).pack })
	narrow("Float64", 8, func() func([]vector) vector { return double.native(avx2).pack })
}

// evenAndOdd sorts 16 consecutive float32s as bfloat16's pack takes them.
func evenAndOdd(low, high vector) []vector {
	const evenLanes, oddLanes, middleQuartersSwapped = 0x88, 0xdd, operand.U8(0xd8)
	var sorted []vector
	for _, chosen := range []operand.U8{evenLanes, oddLanes} {
		v := asm.YMM()
		asm.VSHUFPS(chosen, high, low, v)
		asm.VPERMQ(middleQuartersSwapped, v, v)
		sorted = append(sorted, v)
	}
	return sorted
}

// scaleOf returns the block's largest finite magnitude, or 1 if that is 0, in every lane.
func scaleOf(values elements) vector {
	isFinite, largest, other := finiteFinder(), asm.YMM(), asm.YMM()
	asm.VPXOR(largest, largest, largest)
	eachStep("measure", 4*lanes, func(at reg.Register) {
		for i := range 4 {
			finite, magnitude := isFinite(values(at, 4).Offset(i * int(avx2)))
			asm.VPAND(finite, magnitude, magnitude)
			asm.VPMAXSD(magnitude, largest, largest)
		}
	})
	const halvesSwapped, pairsSwapped, neighboursSwapped = operand.U8(0x4e), operand.U8(0x4e), operand.U8(0xb1)
	asm.VPERMQ(halvesSwapped, largest, other)
	asm.VPMAXSD(other, largest, largest)
	for _, order := range []operand.U8{pairsSwapped, neighboursSwapped} {
		asm.VPSHUFD(order, largest, other)
		asm.VPMAXSD(other, largest, largest)
	}
	asm.VPCMPEQD(stored(0), largest, other)
	asm.VBLENDVPS(other, everyLane(1), largest, largest)
	return largest
}

// encode needs no test for the reserved codes. Clamping gives an infinity its code, and lets a NaN
// through, as VMINPS and VMAXPS prefer their second operand. That converts to the lowest integer,
// which packing saturates to -128.
func encode(block, values elements) {
	scale := scaleOf(values)
	asm.VMOVSS(scale.AsX(), block(nil, 0))
	steps, highest, lowest := everyLane(maxCode), everyLane(maxCode+1), everyLane(-maxCode-1)
	// Packing works within each half of a register, and this puts the groups of four codes back in order.
	order, packedOrder := asm.YMM(), stored(0x07_03_06_02_05_01_04_00)
	asm.VPMOVZXBD(packedOrder, order)
	eachStep("encode", 4*lanes, func(at reg.Register) {
		var codes [4]vector
		for i := range codes {
			v := load(values(at, 4).Offset(i*int(avx2)), int(avx2))
			asm.VDIVPS(scale, v, v)
			asm.VMULPS(steps, v, v)
			asm.VMINPS(v, highest, v)
			asm.VMAXPS(v, lowest, v)
			asm.VCVTPS2DQ(v, v)
			codes[i] = v
		}
		asm.VPACKSSDW(codes[1], codes[0], codes[0])
		asm.VPACKSSDW(codes[3], codes[2], codes[2])
		asm.VPACKSSWB(codes[2], codes[0], codes[0])
		asm.VPERMD(codes[0], order, codes[0])
		asm.VMOVDQU(codes[0], block(at, 1).Offset(scaleSize))
	})
}

// addDecoded makes a reserved code's value from its bits. Its sign goes before an infinity's
// exponent, and of the magnitudes 127 and 128 only the NaN's has a bit left to be the fraction.
func addDecoded(sums, block elements) {
	scale, weight := asm.YMM(), asm.YMM()
	asm.VBROADCASTSS(block(nil, 0), scale)
	asm.VBROADCASTSS(asm.Load(asm.Param("weight"), asm.XMM()), weight)
	unit, maxCodes := everyLane(float32(1)/maxCode), avx2.constant(maxCode*every32)
	infinities := avx2.constant(infinityBits * every32)
	eachStep("decode", lanes, func(at reg.Register) {
		code, v, magnitude, reserved := asm.YMM(), asm.YMM(), asm.YMM(), asm.YMM()
		asm.VPMOVSXBD(block(at, 1).Offset(scaleSize), code)
		asm.VCVTDQ2PS(code, v)
		asm.VMULPS(unit, v, v)
		asm.VMULPS(scale, v, v)

		asm.VPABSD(code, magnitude)
		asm.VPCMPGTD(maxCodes, magnitude, reserved)
		asm.VPSRLD(operand.U8(7), magnitude, magnitude)
		asm.VPSLLD(operand.U8(24), code, code)
		asm.VPOR(infinities, code, code)
		asm.VPOR(magnitude, code, code)
		asm.VBLENDVPS(reserved, code, v, v)

		asm.VMULPS(weight, v, v)
		asm.VADDPS(sums(at, 4), v, v)
		asm.VMOVDQU(v, sums(at, 4))
	})
}
