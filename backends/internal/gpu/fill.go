package gpu

import (
	"lccl/backends"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// fillsOf returns what overwrites a rank's outputs if op fails. Only some threads of a program
// hear of a failure, and the others must not take what it has left for a result.
func fillsOf(op *backends.Op, rank int) (fills []ptx.Fill) {
	switch {
	case op.Kind == backends.Batch:
		for i := range op.Launch.Messages {
			fills = appendFills(fills, op.Launch.Messages[i].Out)
		}
		return fills
	case op.Kind == backends.Broadcast && op.Peer == rank, op.Kind == backends.Reduce && op.Peer != rank:
		return nil // the tensor is only read
	default:
		return appendFills(nil, op.Out)
	}
}

func appendFills(fills []ptx.Fill, out backends.Buffer) []ptx.Fill {
	for address, size := range out.Runs() {
		f := ptx.Fill{To: cuda.Pointer(address), Size: size, Byte: fillByte(out.DType())}
		if last := len(fills) - 1; last >= 0 && fills[last].To.Add(fills[last].Size) == f.To && fills[last].Byte == f.Byte {
			fills[last].Size += size
		} else if size > 0 {
			fills = append(fills, f)
		}
	}
	return fills
}

// fillByte makes a NaN of each element that can be one. Integers get all their bits
// set too, since programs also move floats as bytes, and sizes, which cannot be -1.
func fillByte(dtype backends.DType) byte {
	switch dtype {
	case backends.Float8E4M3FNUZ, backends.Float8E5M2FNUZ:
		return 0x80
	case backends.Bool:
		return 1
	default:
		return 0xFF
	}
}
