package quantize

import "lccl/backends"

// Block is the number of elements that share a scale.
const Block = 256

const scaleSize = 4

// Size returns the encoded bytes of count elements. It is additive over whole blocks.
func Size(count int) int { return count + (count+Block-1)/Block*scaleSize }

// Encode writes the encoding of src to the start of dst. Unless residual is nil, it encodes
// src + residual, but src alone wherever that sum is not finite. It only reads residual.
func Encode(dst, src []byte, dtype backends.DType, residual []float32) {
	var block [Block]float32
	for at, count := 0, len(src)/dtype.Size(); at < count; at += Block {
		values := block[:min(Block, count-at)]
		load(values, src, dtype, residual, at)
		encode(dst[Size(at):Size(at+len(values))], values)
	}
}

// Remember replaces residual with what was lost when Encode made encoded from src and residual:
// src + residual - decoded, or 0 wherever that is not finite.
func Remember(residual []float32, src []byte, dtype backends.DType, encoded []byte) {
	var block [Block]float32
	for at, count := 0, len(src)/dtype.Size(); at < count; at += Block {
		values := block[:min(Block, count-at)]
		load(values, src, dtype, residual, at)
		addDecoded(values, encoded[Size(at):Size(at+len(values))], -1)
		copyFinite(residual[at:at+len(values)], values)
	}
}

// Sum fills dst with the sum of what each of encoded stands for, times its weight unless weights is
// nil. It adds in order, in float32, and rounds once to dtype. dst must not overlap encoded.
func Sum(dst []byte, dtype backends.DType, encoded [][]byte, weights []float32) {
	size := dtype.Size()
	for at, count := 0, len(dst)/size; at < count; at += Block {
		var block [Block]float32
		sums := block[:min(Block, count-at)]
		for i, source := range encoded {
			weight := float32(1)
			if weights != nil {
				weight = weights[i]
			}
			addDecoded(sums, source[Size(at):Size(at+len(sums))], weight)
		}
		narrow(dst[at*size:(at+len(sums))*size], sums, dtype)
	}
}

// load fills values with what is to be encoded, from element at.
func load(values []float32, src []byte, dtype backends.DType, residual []float32, at int) {
	end, size := at+len(values), dtype.Size()
	widen(values, src[at*size:end*size], dtype)
	if residual != nil {
		addIfFinite(values, residual[at:end])
	}
}
