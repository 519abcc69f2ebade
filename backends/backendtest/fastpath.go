package backendtest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/fastpath"
)

// fastPathOn runs a rank's share on the fast path, and goes on in the usual way if that does not finish.
func (w *world) fastPathOn(rank int, step step) (finished bool, err error) {
	op, fastPath := step.shares[rank].op, w.comms[rank].(fastpath.Provider).FastPath()
	if fastPath.Publish(op.Seq, op.DType, op.Reduce, op.In.Flat()) && fastPath.Finish(op.Out.Flat(), op.In.Flat()) {
		return true, step.shares[rank].verify()
	}
	return false, w.runOn(rank, step)
}

func (s *suite) fastPath(t *testing.T) {
	if provider, ok := s.newWorld(t, 2).comms[0].(fastpath.Provider); !ok || provider.FastPath().Limit() == 0 {
		t.Skip("the backend has no fast path")
	}
	s.eachWorld(t, []int{1, 2, 3, 9}, func(w *world) {
		limit := w.comms[0].(fastpath.Provider).FastPath().Limit()
		for _, dtype := range reducibleDTypes() {
			for _, op := range opsFor(dtype) {
				most := limit / dtype.Size()
				if op == backends.PremulSum || most == 0 {
					continue
				}
				count, onSlowPath := pick(w.rng, 1, most, 1+w.rng.IntN(most)), w.rng.IntN(2*w.size())
				step := w.prepare(collective{kind: backends.AllReduce, dtype: dtype, op: op, count: count, inPlace: w.anyPlace})
				w.must(func(rank int) (err error) {
					if rank == onSlowPath {
						return w.runOn(rank, step)
					}
					_, err = w.fastPathOn(rank, step)
					return err
				})
			}
		}
	})
	t.Run("TheLastToComeFinishes", func(t *testing.T) {
		w := s.newWorld(t, 2)
		step := w.sum(8)
		early := w.stall(0, step.shares[0].op)
		finished, err := w.fastPathOn(1, step)
		require.NoError(t, err)
		require.True(t, finished)
		require.NoError(t, patiently(early))
		require.NoError(t, step.shares[0].verify())
	})
	t.Run("Mismatch", func(t *testing.T) {
		w := s.newWorld(t, 2)
		step := w.sum(8)
		step.shares[0].op.Reduce = backends.Max
		early := w.stall(0, step.shares[0].op)
		_, err := w.fastPathOn(1, step)
		requireFault(t, err, backends.ErrMismatch, 0, 1)
		requireFault(t, patiently(early), backends.ErrMismatch, 0, 1)
		_, err = w.fastPathOn(1, w.sum(8))
		require.ErrorIs(t, err, backends.ErrMismatch)
	})
}
