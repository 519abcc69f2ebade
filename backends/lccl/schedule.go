package lccl

import (
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/internal/clock"
)

// A schedule is a collective over several hosts: a list of stages, each of which
// is a collective of this host, a wait for the wire, or a computation that may
// add stages to run next.
//
// A rank never starts a stage on its host while it has anything on the wire.
// So it is either driving all its sockets or needs none, and since all ranks go
// through the same stages, no cycle of waits can form.
type schedule struct {
	*remote
	op    *backends.Op
	terms fingerprint

	stages  []stage // in reverse: the last runs first
	added   []stage // by the running computation, in order
	stalled bool    // the other ranks have been told whom this one waits for
	agreed  bool    // all ranks have been compared, so outputs may be written
	begun   bool    // the last stage, on this host, has been
}

type stage struct {
	onHost  *backends.Op
	compute func() error
	// With neither of those, the stage waits for the parcels that awaited counts, or if nil for all.
	awaited *int
}

func (r *remote) start(op *backends.Op, terms fingerprint) backends.Execution {
	s := &schedule{remote: r, op: op, terms: terms}
	s.noteProgress()
	switch op.Kind {
	case backends.Barrier:
		s.agree(nil, nil, nil)
	case backends.Gather, backends.Scatter, backends.AllToAll:
		s.planExchange()
	default:
		if !s.planSmall() {
			s.agree(nil, nil, nil)
			s.planLarge()
		}
	}
	return s
}

// onHost adds a collective of this host's ranks, whose root and counts are the host's own.
func (s *schedule) onHost(op backends.Op) {
	op.Seq, op.DType = s.op.Seq, max(op.In.DType(), op.Out.DType())
	s.added = append(s.added, stage{onHost: &op})
}

func (s *schedule) then(compute func() error) { s.added = append(s.added, stage{compute: compute}) }

// do is then for what cannot fail.
func (s *schedule) do(compute func()) {
	s.then(func() error {
		compute()
		return nil
	})
}

func (s *schedule) await(awaited *int) { s.added = append(s.added, stage{awaited: awaited}) }

// flush waits until the wire is empty.
func (s *schedule) flush() { s.await(nil) }

func (s *schedule) name() string { return s.terms.name(s.op.Seq) }

func (s *schedule) Advance(patience time.Duration) (bool, error) {
	p := spin.For(patience, s.op.Unattended)
	done, err := s.advance(&p)
	if err == nil && !done {
		err = s.comm.health.err()
	}
	if err != nil {
		s.collectiveFailed.Store(true)
		return true, s.comm.health.fail(err)
	}
	if !done || s.stalled {
		s.stalled = !done
		s.noteProgress()
	}
	return done, nil
}

func (s *schedule) advance(p *spin.Patience) (bool, error) {
	for count := 1; ; count++ {
		slices.Reverse(s.added)
		s.stages, s.added = append(s.stages, s.added...), s.added[:0]
		if len(s.stages) == 0 {
			return true, nil
		}
		if count%turnsPerLook == 0 && p.Left(clock.Now()) <= 0 {
			return false, nil
		}
		st := s.stages[len(s.stages)-1]
		done, err := s.run(st, p)
		if laggard := s.laggardOf(st); laggard != 0 && (s.op.Laggard == 0 || !done) {
			s.op.Laggard = laggard
		}
		if !done || err != nil {
			return false, err
		}
		s.stages, s.begun = s.stages[:len(s.stages)-1], false
	}
}

func (s *schedule) run(st stage, p *spin.Patience) (bool, error) {
	switch host := s.comm.host; {
	case st.compute != nil:
		return true, st.compute()
	case st.onHost == nil:
		return s.wire.drive(p, st.awaited, s.name)
	case !s.begun:
		s.begun = true
		if err := host.begin(st.onHost, s.terms, nil); err != nil {
			return true, err
		}
		fallthrough
	default:
		return host.advance(p)
	}
}

func (s *schedule) laggardOf(st stage) int {
	switch {
	case st.onHost != nil:
		return st.onHost.Laggard
	case st.compute != nil:
		return 0
	}
	return s.wire.laggard
}

// waitingFor returns the ranks that the current stage needs.
func (s *schedule) waitingFor() []int {
	if s.begun {
		late, _ := s.comm.host.awaited()
		return late
	}
	return s.wire.peers()
}

// partsOf returns each rank's part of b.
func partsOf(b backends.Buffer, counts []int, n int) []backends.Buffer {
	offsets, parts := make([]int, n+1), make([]backends.Buffer, n)
	cut(offsets, b, counts)
	for r := range parts {
		parts[r] = b.Section(offsets[r], offsets[r+1]-offsets[r])
	}
	return parts
}

// joined returns the parts of ranks, end to end, and their lengths.
func joined(parts []backends.Buffer, ranks []int) (backends.Buffer, []int) {
	chosen, counts := make([]backends.Buffer, len(ranks)), make([]int, len(ranks))
	for i, r := range ranks {
		chosen[i], counts[i] = parts[r], parts[r].Len()
	}
	b, _ := backends.Join(chosen...) // parts of one buffer have one dtype, and a total that fits
	return b, counts
}

// bytesOf returns the memory of a buffer that was made from a slice.
func bytesOf(b backends.Buffer) []byte { return b.Window(0, b.Size()) }

// copyBuffer copies src to dst, which is the same memory or apart from it.
func copyBuffer(dst, src backends.Buffer) {
	if dst.Equal(src) {
		return
	}
	if run := src.Window(0, src.Size()); run != nil {
		dst.Store(run, 0)
		return
	}
	var scratch [16 << 10]byte
	for offset := 0; offset < src.Size(); offset += len(scratch) {
		piece := scratch[:min(len(scratch), src.Size()-offset)]
		src.Load(piece, offset)
		dst.Store(piece, offset)
	}
}
