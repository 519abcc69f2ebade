// Package quantize is the arithmetic of the int8 all-reduce: it encodes floats in a byte each, and
// adds up what several hosts have encoded.
//
// Elements are encoded in blocks of [Block]. A block is its scale, a little-endian float32 that is
// the largest finite magnitude among its elements (1 if that is 0), and then a signed byte for each:
//
//	-126 to 126   code / 126 * scale, the nearest such value to the element
//	127, -127     infinity, with that sign
//	-128          NaN
//
// So an element is off by at most scale/252, plus float32's rounding. Zero and the largest
// magnitude are exact, and an element that is not finite has no effect on the others. All
// arithmetic is in float32: a float64 beyond its range becomes an infinity.
//
// The bits are the same on every CPU, by the rules of package kernels: each vector kernel has a
// twin in plain Go, no multiplication is fused with an addition, and every NaN is written with all
// its bits set.
//
// The functions take float16, bfloat16, float32 and float64, in slices of any alignment. A call's
// data start at a block's start, and only its last block may be short. They keep no state and do
// not allocate, so any thread may call them. They panic if a slice is too short.
package quantize
