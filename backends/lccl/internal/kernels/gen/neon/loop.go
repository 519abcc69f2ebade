package main

import "fmt"

const (
	vectorBytes     = 16
	sliceHeaderSize = 24
	factorSize      = 8
)

// The general registers.
const (
	dst, also, length, at = "R0", "R1", "R2", "R3" // length and at are in bytes
	srcs, srcsEnd, first  = "R4", "R5", "R6"
	nextSrc, nextFactor   = "R7", "R8"
	end, address, scratch = "R9", "R10", "R11"
)

// The vector registers. A step has up to 8 accumulators, for up to 4 vectors of elements.
const (
	accs      vector = 0
	values    vector = 8  // one source's elements, widened as accs are
	elements  vector = 16 // as they are in memory
	temp      vector = 20 // and temp+1
	scale     vector = 22 // a source's factor, or the number of sources
	constants vector = 23 // and all after it
)

// A reduction folds sources with one instruction. FMIN and FMAX need no help: they pass NaN on, and
// order -0 before +0.
type reduction struct {
	name, instruction string
	divides, weighs   bool
}

var reductions = []reduction{
	{name: "sum", instruction: "VFADD"},
	{name: "avg", instruction: "VFADD", divides: true},
	{name: "premulSum", instruction: "VFADD", weighs: true},
	{name: "product", instruction: "VFMUL"},
	{name: "min", instruction: "VFMIN"},
	{name: "max", instruction: "VFMAX"},
}

type kernel struct {
	format
	op reduction
}

// emit writes a Kernel that takes steps of several vectors, then of one, then of one element. Each
// does the same to the lanes it fills, so an element's position cannot change its bits.
func (k kernel) emit() {
	function(k.op.name+k.name, "dst, also []byte, srcs [][]byte, factors []float64", 4*sliceHeaderSize)
	line("MOVD dst_base+0(FP), %s", dst)
	line("MOVD dst_len+8(FP), %s", length)
	line("MOVD also_base+24(FP), %s", also)
	line("MOVD srcs_base+48(FP), %s", srcs)
	line("MOVD srcs_len+56(FP), %s", srcsEnd)
	if k.op.divides {
		line("SCVTFD %s, F%d", srcsEnd, scale)
		k.spreadScale()
	}
	line("MOVD $%d, %s", sliceHeaderSize, scratch)
	line("MADD %s, %s, %s, %[3]s", scratch, srcs, srcsEnd)
	line("MOVD (%s), %s", srcs, first)
	line("MOVD ZR, %s", at)
	k.loadConstants()
	if k.size > 1 { // One vector of 8-bit floats is work enough for a step.
		k.steps(4 * vectorBytes)
	}
	k.steps(vectorBytes)
	k.steps(k.size)
	line("RET")
}

// spreadScale fills scale with the float64 in its first lane, rounded to an accumulator.
func (k kernel) spreadScale() {
	if k.lanes == singles {
		line("FCVTDS F%d, F%[1]d", scale)
	}
	line("VDUP %v.%c[0], %[1]v.%[3]s", scale, k.lanes[0], k.lanes)
}

// steps emits a loop that reduces n bytes at a time, while that many are left.
func (k kernel) steps(n int) {
	name := fmt.Sprintf("by%d", n)
	vectors := vector(max(n/vectorBytes, 1))
	line("AND $%d, %s, %s", -n, length, end)
	line("B %s_test", name)

	label(name)
	if k.op.weighs {
		line("MOVD factors_base+72(FP), %s", nextFactor)
	}
	k.read(accs, first, n)
	line("ADD $%d, %s, %s", sliceHeaderSize, srcs, nextSrc)
	line("CMP %s, %s", srcsEnd, nextSrc)
	line("BHS %s_folded", name)

	label(name + "_source")
	line("MOVD.P %d(%s), %s", sliceHeaderSize, nextSrc, address)
	k.read(values, address, n)
	for i := range k.accumulators(n) {
		set(accs+i, k.op.instruction, k.lanes, accs+i, values+i)
	}
	line("CMP %s, %s", srcsEnd, nextSrc)
	line("BLO %s_source", name)

	label(name + "_folded")
	if k.op.divides {
		for i := range k.accumulators(n) {
			set(accs+i, "VFDIV", k.lanes, accs+i, scale)
		}
	}
	for i := range vectors {
		k.narrow(elements+i, accs+i*k.accumulators(vectorBytes))
	}
	line("ADD %s, %s, %s", at, dst, address)
	store(elements, address, n)
	line("CBZ %s, %s_next", also, name)
	line("ADD %s, %s, %s", at, also, address)
	store(elements, address, n)

	label(name + "_next")
	line("ADD $%d, %s", n, at)
	label(name + "_test")
	line("CMP %s, %s", end, at)
	line("BLO %s", name)
}

// accumulators says how many a step of n bytes has.
func (k kernel) accumulators(n int) vector { return vector(max(n/vectorBytes, 1) * max(4/k.size, 1)) }

// read puts the values of n bytes of src in to and the registers after it.
func (k kernel) read(to vector, src string, n int) {
	line("ADD %s, %s, %s", at, src, address)
	if k.widen == nil {
		load(to, address, n)
	} else {
		load(elements, address, n)
		for i := range vector(max(n/vectorBytes, 1)) {
			k.widen(to+i*k.accumulators(vectorBytes), elements+i)
		}
	}
	if k.op.weighs {
		line("FMOVD.P %d(%s), F%d", factorSize, nextFactor, scale)
		k.spreadScale()
		for i := range k.accumulators(n) {
			set(to+i, "VFMUL", k.lanes, to+i, scale)
		}
	}
}
