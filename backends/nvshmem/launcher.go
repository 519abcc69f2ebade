package nvshmem

import (
	"cmp"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A plan is work in steps, each of which is a few launches.
type plan struct {
	steps int
	step  func(s *launcher, i int)
}

func once(step func(*launcher)) plan { return plan{1, func(s *launcher, _ int) { step(s) }} }

func (p plan) then(next plan) plan {
	return plan{p.steps + next.steps, func(s *launcher, i int) {
		if i < p.steps {
			p.step(s, i)
		} else {
			next.step(s, i-p.steps)
		}
	}}
}

// A launcher puts a plan on a stream. After its first error it launches nothing.
type launcher struct {
	plan
	engine  *engine
	stream  cuda.Stream
	timeout time.Duration

	next       int
	launches   int        // since the checkpoint
	checkpoint cuda.Event // 0 until the plan has needed one
	// pending, unless it is nil, brings the outcome of what the next step must wait for.
	pending <-chan error
	err     error
}

// stride is how many launches lie between checkpoints. The driver's queue holds about a thousand, and then
// blocks the thread where it can notice no failure. So a long plan stays within two strides of the device.
const stride = 256

// advance launches the next step, unless there is none, it must wait, or the device is too far behind.
func (s *launcher) advance() bool {
	if s.next == s.steps || s.err != nil || s.pending != nil && !s.resume() || s.launches >= stride && !s.passCheckpoint() {
		return false
	}
	s.step(s, s.next)
	s.next++
	return true
}

// resume lingers, since the next poll may be a long way off for a plan that waits at every step.
func (s *launcher) resume() bool {
	select {
	case s.err = <-s.pending:
		s.pending = nil
		return s.err == nil
	case <-time.After(time.Millisecond):
		return false
	}
}

func (s *launcher) passCheckpoint() (passed bool) {
	if s.checkpoint == 0 {
		s.checkpoint, s.err = cuda.NewEvent()
	}
	if s.err == nil {
		passed, s.err = s.checkpoint.Reached()
	}
	if passed {
		s.launches, s.err = 0, s.checkpoint.Record(s.stream)
	}
	return passed
}

func (s *launcher) release() error {
	if s.checkpoint == 0 {
		return s.err
	}
	return cmp.Or(s.err, s.checkpoint.Destroy())
}

func (s *launcher) launch(f func() error) {
	if s.err == nil {
		s.launches++
		s.err = f()
	}
}

// The next four are lccl's kernels, which do nothing once the engine has stopped.

func (s *launcher) copy(to cuda.Pointer, from gpu.Span) {
	s.launch(func() error {
		return s.engine.kernels.Copy(s.stream, ptx.Copy{
			To: to, From: from.Pointer, Size: from.Size, Stop: s.engine.stop.pointer, Release: s.engine.stop.release(),
		})
	})
}

func (s *launcher) set(at cuda.Pointer, value uint64) {
	s.launch(func() error {
		return s.engine.kernels.Signal(s.stream, ptx.Signal{At: at, Value: value, Update: backends.Set, Stop: s.engine.stop.pointer})
	})
}

// await waits until rank has raised a word to value.
func (s *launcher) await(at cuda.Pointer, value uint64, rank int) {
	s.launch(func() error {
		return s.engine.kernels.Wait(s.stream, ptx.Wait{
			At: at, Value: value, Timeout: s.timeout, Stop: s.engine.stop.pointer, Code: uint32(awaitedRank + rank),
			Release: s.engine.stop.release(),
		})
	})
}

func (s *launcher) reduce(r ptx.Reduction) {
	r.Stop = s.engine.stop.pointer
	s.launch(func() error { return s.engine.kernels.Reduce(s.stream, r) })
}

// The rest are NVSHMEM's, which run whatever has happened.

func (s *launcher) put(to cuda.Pointer, from gpu.Span, rank int) {
	s.launch(func() error { return s.engine.lib.Put(s.stream, to, from.Pointer, from.Size, s.engine.pes[rank]) })
}

func (s *launcher) get(to gpu.Span, from cuda.Pointer, rank int) {
	s.launch(func() error { return s.engine.lib.Get(s.stream, to.Pointer, from, to.Size, s.engine.pes[rank]) })
}

func (s *launcher) signal(at cuda.Pointer, value uint64, update backends.Update, rank int) {
	s.launch(func() error { return s.engine.lib.Signal(s.stream, at, value, update, s.engine.pes[rank]) })
}

func (s *launcher) quiet() {
	s.launch(func() error { return s.engine.lib.Quiet(s.stream) })
}
