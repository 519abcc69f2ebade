package composite

import (
	"cmp"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/kernels"
	"lccl/internal/scratch"
)

// maxSparseBytes bounds what the other ranks can make this one allocate for a sparse all-reduce.
const maxSparseBytes = 16 << 30

// A sparseExecution is a sparse all-reduce. Each rank sums its own repeated
// rows; the ranks gather how many rows each has, then the rows themselves; and
// each sums them all, in rank order.
type sparseExecution struct {
	backends.Execution // the gather that is running

	runner  *Runner
	op      *backends.Op
	terms   fingerprint.Fingerprint
	rowSize int
	gathers int // how many have been started

	rows   []int64
	values []byte
	counts []int64
	// These are from [scratch.Take].
	allRows   []int64
	allValues []byte
}

// SparseAllReduce starts one.
func (c *Runner) SparseAllReduce(op *backends.Op) (backends.Execution, error) {
	e := &sparseExecution{runner: c, op: op, rowSize: op.Sparse.Width * op.DType.Size(), counts: make([]int64, c.Size)}
	e.terms, _ = fingerprint.Of(op)
	err := e.sumOwn()
	if err == nil {
		err = e.gather(backends.Slice([]int64{int64(len(e.rows))}), backends.Slice(e.counts), 0)
	}
	if err != nil {
		return nil, e.fail(err)
	}
	c.sparse = e
	return e, nil
}

func (e *sparseExecution) sumOwn() (err error) {
	in := e.op.In
	values := in.Window(0, in.Size())
	if values == nil {
		if values, err = scratch.Take[byte](in.Size()); err != nil {
			return err
		}
		defer scratch.Release(values)
		in.Load(values, 0)
	}
	e.rows, e.values, err = e.sum(e.op.Sparse.Rows, values)
	return err
}

func (e *sparseExecution) fail(cause error) error {
	return e.runner.Health.Fail(e.runner.Health.Blaming("hold the sparse tensors", cause))
}

func (e *sparseExecution) release() {
	scratch.Release(e.allRows)
	scratch.Release(e.allValues)
	e.allRows, e.allValues, e.runner.sparse = nil, nil, nil
}

// gather starts an all-gather in which each rank gives perRow elements for each of its rows, or else one.
func (e *sparseExecution) gather(in, out backends.Buffer, perRow int) (err error) {
	op := &backends.Op{Kind: backends.AllGather, Seq: e.op.Seq, DType: in.DType(), In: in, Out: out}
	if perRow > 0 {
		for _, count := range e.counts {
			op.OutCounts = append(op.OutCounts, int(count)*perRow)
		}
	}
	e.gathers++
	e.Execution, err = e.runner.Start(op, e.terms, nil)
	return err
}

func (e *sparseExecution) Advance(patience time.Duration) (bool, error) {
	done, err := e.advance(patience)
	if done {
		e.release()
	}
	if err != nil {
		err = e.fail(err)
	}
	return done, err
}

func (e *sparseExecution) advance(patience time.Duration) (bool, error) {
	for {
		done, err := e.Execution.Advance(patience)
		if !done || err != nil {
			return done, err
		}
		switch e.gathers {
		case 1:
			err = e.gatherRows()
		case 2:
			err = e.gather(backends.Slice(e.values), backends.Slice(e.allValues), e.rowSize)
		default:
			var sum []byte
			if e.op.Sparse.SumRows, sum, err = e.sum(e.allRows, e.allValues); err == nil {
				e.op.Sparse.Sum, err = backends.Bytes(sum, e.op.DType)
			}
			return true, err
		}
		if err != nil {
			return true, err
		}
	}
}

func (e *sparseExecution) gatherRows() (err error) {
	total, limit := int64(0), maxSparseBytes/int64(e.rowSize+8)
	for rank, count := range e.counts {
		if count < 0 || count > limit-total {
			return backends.Faultf(backends.ErrSystem, []int{rank},
				"with rank %d's %d rows, the sparse tensors exceed %d GiB: reduce them as dense ones",
				rank, count, maxSparseBytes>>30)
		}
		total += count
	}
	if e.allRows, err = scratch.Take[int64](int(total)); err != nil {
		return err
	}
	if e.allValues, err = scratch.Take[byte](int(total) * e.rowSize); err != nil {
		return err
	}
	return e.gather(backends.Slice(e.rows), backends.Slice(e.allRows), 1)
}

// sum returns the distinct rows in ascending order, each with the sum of its values in the order given.
func (e *sparseExecution) sum(rows []int64, values []byte) (distinct []int64, sums []byte, err error) {
	order, err := scratch.Take[int](len(rows))
	if err != nil {
		return nil, nil, err
	}
	defer scratch.Release(order)
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Or(cmp.Compare(rows[a], rows[b]), a-b) })
	if distinct, err = scratch.Make[int64](len(rows)); err != nil {
		return nil, nil, err
	}
	for i, at := range order {
		distinct[i] = rows[at]
	}
	distinct = slices.Compact(distinct)

	if sums, err = scratch.Make[byte](len(distinct) * e.rowSize); err != nil {
		return nil, nil, err
	}
	kernel := kernels.For(e.op.DType, backends.Sum)
	var sources [][]byte
	for i, row := range distinct {
		for sources = sources[:0]; len(order) > 0 && rows[order[0]] == row; order = order[1:] {
			sources = append(sources, values[order[0]*e.rowSize:][:e.rowSize])
		}
		kernel(sums[i*e.rowSize:][:e.rowSize], nil, sources, nil)
	}
	return distinct, sums, nil
}

// Hold implements [backends.Holder]. The sum goes to memory of its own.
func (e *sparseExecution) Hold() bool { return true }

// Release implements [backends.Holder].
func (e *sparseExecution) Release() {}
