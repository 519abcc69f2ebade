package backendtest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lccl/backends"
)

// overlap checks a [backends.Overlapper], on which each rank has its own number of collectives under way, and holds some.
func (s *suite) overlap(t *testing.T) {
	s.eachWorld(t, []int{2, 3, 5, 9}, func(w *world) {
		if o, ok := w.comms[0].(backends.Overlapper); !ok || !o.Overlaps(&backends.Op{Kind: backends.Barrier}) {
			return
		}
		w.runOverlapped(s.drawSteps(w, 30))

		// Each rank starts some of these early, and then another collective has to come first.
		before := w.seq
		forgotten := s.drawSteps(w, 4)
		w.seq = before
		first, counts := s.drawSteps(w, 1), w.rng.Perm(max(w.size(), len(forgotten)+1))
		w.must(func(rank int) error { return w.startAndRewind(rank, forgotten[:min(counts[rank], len(forgotten))]) })
		for _, step := range forgotten {
			w.seq++
			for _, share := range step.shares {
				share.op.Seq = w.seq
			}
		}
		w.runOverlapped(slices.Concat(first, forgotten, s.drawSteps(w, 10)))
	})
}

func (s *suite) drawSteps(w *world, n int) (steps []step) {
	for range n {
		dtype := pick(w.rng, backends.Float32, backends.BFloat16, backends.Int32)
		steps = append(steps, w.prepare(collective{
			kind: pick(w.rng, append(withData, backends.AllReduce, backends.Barrier)...), dtype: dtype, op: pick(w.rng, opsFor(dtype)...),
			count: s.drawCount(w, dtype) / pick(w.rng, 1, w.size()), uneven: w.rng.IntN(3) == 0, inPlace: w.anyPlace, layout: w.anyLayout,
		}))
	}
	return steps
}

func (w *world) runOverlapped(steps []step) {
	seed := w.rng.Uint64()
	w.must(func(rank int) error {
		random := rand.New(rand.NewPCG(seed, uint64(rank)))
		var started []backends.Execution
		for i, s := range steps {
			for ahead := min(i+1+pick(random, 0, 0, 1, 8), len(steps)); len(started) < ahead; {
				op := steps[len(started)].shares[rank].op
				op.Held = len(started) > i && random.IntN(4) == 0
				execution, err := w.comms[rank].Start(op)
				if err != nil {
					return err
				}
				started = append(started, execution)
			}
			if s.shares[rank].op.Held {
				started[i].(backends.Holder).Release()
			}
			if err := errors.Join(w.drive(started[i]), s.shares[rank].verify()); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
		return nil
	})
}

// startAndRewind gives steps time to get as far as they can while they are held, which must leave their buffers alone.
func (w *world) startAndRewind(rank int, steps []step) error {
	var (
		started []backends.Execution
		tensors []*tensor
		before  [][]byte
	)
	for _, s := range steps {
		share := s.shares[rank]
		for _, x := range share.tensors {
			tensors, before = append(tensors, x), append(before, x.read())
		}
		share.op.Held = true
		execution, err := w.comms[rank].Start(share.op)
		if err != nil {
			return err
		}
		started = append(started, execution)
	}
	for began := time.Now(); len(started) > 0 && time.Since(began) < 2*moment; {
		if done, err := started[0].Advance(moment); done {
			return errors.Join(errors.New("a collective that is held has ended"), err)
		}
	}
	w.comms[rank].(backends.Overlapper).Rewind()
	for i, x := range tensors {
		if err := x.holds(false, before[i]); err != nil {
			return fmt.Errorf("a collective that is held has written: %w", err)
		}
	}
	return nil
}
