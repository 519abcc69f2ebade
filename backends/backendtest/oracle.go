package backendtest

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"math/big"
	"slices"

	"lccl/backends"
)

// reduce is what combining inputs, in their order, must give.
//
//go:norace
func reduce(dtype backends.DType, op backends.ReduceOp, inputs [][]byte, factors []float64) []byte {
	n := numbers[dtype]
	if dtype == backends.Bool && op == backends.Sum {
		op = backends.BOr
	}
	result, column := make([]byte, len(inputs[0])), make([]uint64, len(inputs))
	for i := range len(result) / n.bytes {
		for rank, input := range inputs {
			column[rank] = n.get(input, i)
		}
		switch {
		case n.exponent > 0:
			n.put(result, i, n.reduceFloats(op, column, factors))
		case op == backends.Avg:
			n.put(result, i, n.mean(column))
		default:
			n.put(result, i, n.reduceIntegers(op, column))
		}
	}
	return result
}

// reduceByHost is reduce for ranks on several hosts: each host's ranks are
// combined, then the hosts, in the order of their first ranks. That matters only to floats.
func reduceByHost(dtype backends.DType, op backends.ReduceOp, inputs [][]byte, factors []float64, hosts []int) []byte {
	if numbers[dtype].exponent == 0 || slices.Min(hosts) == slices.Max(hosts) {
		return reduce(dtype, op, inputs, factors)
	}
	var partials [][]byte
	var weights []float64
	for first, host := range hosts {
		if slices.Index(hosts, host) != first {
			continue
		}
		var ownInputs [][]byte
		var ownFactors []float64
		for rank := range hosts {
			if hosts[rank] == host {
				ownInputs, ownFactors = append(ownInputs, inputs[rank]), append(ownFactors, factors[rank])
			}
		}
		partials = append(partials, reduce(dtype, op, ownInputs, ownFactors))
		weights = append(weights, float64(len(ownInputs))/float64(len(hosts)))
	}
	switch {
	case op == backends.PremulSum:
		op = backends.Sum
	case op == backends.Avg && slices.Min(weights) != slices.Max(weights):
		op = backends.PremulSum
	}
	return reduce(dtype, op, partials, weights)
}

//go:norace
func (n number) reduceFloats(op backends.ReduceOp, column []uint64, factors []float64) uint64 {
	// One float64 operation on float32s, rounded again, is the float32 operation.
	round := func(x float64) float64 {
		if n.bytes == 8 {
			return x
		}
		return float64(float32(x))
	}
	var total float64
	for rank, bits := range column {
		x := n.toFloat(bits)
		if op == backends.PremulSum {
			x = round(float64(x * round(factors[rank]))) // the conversion forbids a fused multiply-add
		}
		switch {
		case rank == 0:
			total = x
		case math.IsNaN(total) || math.IsNaN(x):
			total = math.NaN()
		case op == backends.Product:
			total = round(total * x)
		case op == backends.Min:
			total = math.Min(total, x)
		case op == backends.Max:
			total = math.Max(total, x)
		default:
			total = round(total + x)
		}
	}
	if op == backends.Avg {
		total = round(total / float64(len(column)))
	}
	return n.fromFloat(total)
}

//go:norace
func (n number) reduceIntegers(op backends.ReduceOp, column []uint64) uint64 {
	total := column[0]
	for _, x := range column[1:] {
		less := x < total
		if n.signed {
			less = n.toInt(x) < n.toInt(total)
		}
		switch {
		case op == backends.Sum:
			total += x
		case op == backends.Product:
			total *= x
		case op == backends.BAnd:
			total &= x
		case op == backends.BOr:
			total |= x
		case op == backends.BXor:
			total ^= x
		case op == backends.Min && less, op == backends.Max && !less:
			total = x
		}
	}
	return total
}

func (n number) mean(column []uint64) uint64 {
	var sum, x big.Int
	for _, bits := range column {
		if n.signed {
			sum.Add(&sum, x.SetInt64(n.toInt(bits)))
		} else {
			sum.Add(&sum, x.SetUint64(bits))
		}
	}
	sum.Quo(&sum, x.SetInt64(int64(len(column))))
	if n.signed {
		return uint64(sum.Int64())
	}
	return sum.Uint64()
}

// sumRows returns each distinct row, ascending, and the sum of the values given for it.
func sumRows(dtype backends.DType, width int, rows []int64, values []byte) ([]int64, []byte) {
	given, rowBytes := map[int64][][]byte{}, width*dtype.Size()
	for i, row := range rows {
		given[row] = append(given[row], values[i*rowBytes:][:rowBytes])
	}
	distinct := slices.Sorted(maps.Keys(given))
	var sums []byte
	for _, row := range distinct {
		sums = append(sums, reduce(dtype, backends.Sum, given[row], nil)...)
	}
	return distinct, sums
}

// compare demands the same bits, except that after arithmetic any NaN will do for a NaN.
func compare(dtype backends.DType, arithmetic bool, want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	if len(want) != len(got) {
		return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
	}
	n := number{bytes: 1}
	if arithmetic {
		n = numbers[dtype]
	}
	for i := range len(want) / n.bytes {
		w, g := n.get(want, i), n.get(got, i)
		bothNaN := w != g && n.exponent > 0 && math.IsNaN(n.toFloat(w)) && math.IsNaN(n.toFloat(g))
		if w != g && !bothNaN {
			return fmt.Errorf("at byte %d of %d: got %#x, want %#x", i*n.bytes, len(want), g, w)
		}
	}
	return nil
}
