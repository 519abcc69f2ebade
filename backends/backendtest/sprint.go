package backendtest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"lccl/backends"
)

// sprintOn runs a rank's share by the shortcut, and goes on in the usual way if that does not finish.
func (w *world) sprintOn(rank int, step step) (finished bool, err error) {
	op, sprinter := step.shares[rank].op, w.comms[rank].(backends.Sprinter)
	if sprinter.SetOff(op.Seq, op.DType, op.Reduce, op.In.Flat()) && sprinter.Finish(op.Out.Flat(), op.In.Flat()) {
		return true, step.shares[rank].verify()
	}
	return false, w.runOn(rank, step)
}

func (s *suite) sprints(t *testing.T) {
	if sprinter, ok := s.newWorld(t, 2).comms[0].(backends.Sprinter); !ok || sprinter.SprintLimit() == 0 {
		t.Skip("the backend has no shortcut")
	}
	s.eachWorld(t, []int{1, 2, 3, 9}, func(w *world) {
		limit := w.comms[0].(backends.Sprinter).SprintLimit()
		for _, dtype := range reducibleDTypes() {
			for _, op := range opsFor(dtype) {
				most := limit / dtype.Size()
				if op == backends.PremulSum || most == 0 {
					continue
				}
				count, walker := pick(w.rng, 1, most, 1+w.rng.IntN(most)), w.rng.IntN(2*w.size())
				step := w.prepare(collective{kind: backends.AllReduce, dtype: dtype, op: op, count: count, inPlace: w.anyPlace})
				w.must(func(rank int) (err error) {
					if rank == walker {
						return w.runOn(rank, step)
					}
					_, err = w.sprintOn(rank, step)
					return err
				})
			}
		}
	})
	t.Run("TheLastToComeFinishes", func(t *testing.T) {
		w := s.newWorld(t, 2)
		step := w.sum(8)
		early := w.stall(0, step.shares[0].op)
		finished, err := w.sprintOn(1, step)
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
		_, err := w.sprintOn(1, step)
		requireFault(t, err, backends.ErrMismatch, 0, 1)
		requireFault(t, patiently(early), backends.ErrMismatch, 0, 1)
		_, err = w.sprintOn(1, w.sum(8))
		require.ErrorIs(t, err, backends.ErrMismatch)
	})
}
