package interhost

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/interhost/plan"
	"lccl/backends/lccl/internal/kernels"
	"lccl/backends/lccl/internal/quantize"
	"lccl/internal/scratch"
)

// arithmetic takes the steps that need nothing but this rank's memory.
type arithmetic struct {
	sources [][]byte
	weights []float32
	// flat stands in for the caller's memory where that is strided.
	flat []byte
}

func (a *arithmetic) compute(s *segment, step *plan.Step) (err error) {
	switch step.Action {
	case plan.Copy:
		copyBuffer(s.buffer(step.To, step.DType), s.buffer(step.From, step.DType))
	case plan.Quantize, plan.Remember:
		var source []byte
		if source, err = a.read(s.section(step.From[0], step.DType)); err != nil {
			return err
		}
		if encoded, residual := s.bytes(step.To[0]), s.residual(step.Residual); step.Action == plan.Quantize {
			quantize.Encode(encoded, source, step.DType, residual)
		} else {
			quantize.Remember(residual, source, step.DType, encoded)
		}
	default:
		return a.combine(s, step)
	}
	return nil
}

// combine takes a Reduce or a Dequantize step. At most one of its sources is the caller's memory.
func (a *arithmetic) combine(s *segment, step *plan.Step) error {
	sourceType := step.DType
	if step.Action == plan.Dequantize {
		sourceType = backends.Uint8
	}
	a.sources = a.sources[:0]
	defer func() { clear(a.sources) }()
	for _, r := range step.From {
		source, err := a.read(s.section(r, sourceType))
		if err != nil {
			return err
		}
		a.sources = append(a.sources, source)
	}
	to := s.section(step.To[0], step.DType)
	flat, err := a.flatten(to)
	if err != nil {
		return err
	}
	if step.Action == plan.Reduce {
		kernels.For(step.DType, step.Op)(flat, nil, a.sources, step.Weights)
	} else {
		quantize.Sum(flat, step.DType, a.sources, a.narrow(step.Weights))
	}
	if !to.Contiguous() {
		to.Store(flat, 0)
	}
	return nil
}

func (a *arithmetic) narrow(weights []float64) []float32 {
	if weights == nil {
		return nil
	}
	a.weights = a.weights[:0]
	for _, w := range weights {
		a.weights = append(a.weights, float32(w))
	}
	return a.weights
}

// flatten returns b's memory or, if that is strided, as much that stands in for it.
func (a *arithmetic) flatten(b backends.Buffer) (_ []byte, err error) {
	if b.Contiguous() {
		return b.Flat(), nil
	}
	if len(a.flat) < b.Size() {
		a.release()
		if a.flat, err = scratch.Take[byte](b.Size()); err != nil {
			return nil, err
		}
	}
	return a.flat[:b.Size()], nil
}

// read is flatten with b's bytes.
func (a *arithmetic) read(b backends.Buffer) ([]byte, error) {
	flat, err := a.flatten(b)
	if err == nil && !b.Contiguous() {
		b.Load(flat, 0)
	}
	return flat, err
}

func (a *arithmetic) release() {
	scratch.Release(a.flat)
	a.flat = nil
}

// copyBuffer copies src to dst, which is the same memory or apart from it.
func copyBuffer(dst, src backends.Buffer) {
	if dst.Equal(src) {
		return
	}
	if run := src.Flat(); run != nil {
		dst.Store(run, 0)
		return
	}
	if run := dst.Flat(); run != nil {
		src.Load(run, 0)
		return
	}
	var piece [16 << 10]byte
	for offset := 0; offset < src.Size(); offset += len(piece) {
		n := min(len(piece), src.Size()-offset)
		src.Load(piece[:n], offset)
		dst.Store(piece[:n], offset)
	}
}
