package backendtest

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/fastpath"
)

const (
	// hang is how long anything may take before it counts as never ending.
	hang = 30 * time.Second
	// moment is long enough for other goroutines to reach a wait. No result depends on it.
	moment = 20 * time.Millisecond
)

// A world is one clique, with all of its ranks.
type world struct {
	t       *testing.T
	backend backends.Collectives
	comms   []backends.Communicator
	hosts   []int   // of each rank
	device  *Device // nil for host memory
	rng     *rand.Rand
	seq     uint64
	// drive takes an execution to its end.
	drive func(backends.Execution) error
}

func (s *suite) newBackend(t *testing.T) backends.Collectives {
	backend := s.New()
	t.Cleanup(backend.Destroy)
	return backend
}

func newClique(t *testing.T, backend backends.Collectives, size int) backends.Clique {
	id, err := backend.NewUniqueID()
	require.NoError(t, err)
	return backends.Clique{ID: id, Incarnations: slices.Repeat([]backends.Incarnation{1}, size)}
}

func (s *suite) localRanks(size int, ranks ...int) []backends.LocalRank {
	local := make([]backends.LocalRank, len(ranks))
	for i, rank := range ranks {
		local[i] = backends.LocalRank{Rank: rank, Config: s.config(rank, size)}
	}
	return local
}

// newWorld connects size ranks, and their devices if they have any.
func (s *suite) newWorld(t *testing.T, size int) *world {
	w := s.newLazyWorld(t, size)
	if s.Device != nil {
		w.must(func(rank int) error { return w.comms[rank].(connector).Connect(within(t, hang)) })
	}
	return w
}

// newLazyWorld creates size ranks, each by a call of its own.
func (s *suite) newLazyWorld(t *testing.T, size int) *world {
	backend := s.newBackend(t)
	clique, comms := newClique(t, backend, size), make([]backends.Communicator, size)
	require.NoError(t, errors.Join(together(size, func(rank int) error {
		made, err := backend.NewCommunicators(within(t, hang), clique, s.localRanks(size, rank))
		if err == nil {
			comms[rank] = made[0]
		}
		return err
	})...))
	return s.adopt(t, backend, comms)
}

// adopt makes a world of comms, which must be in rank order, and closes them after the test.
func (s *suite) adopt(t *testing.T, backend backends.Collectives, comms []backends.Communicator) *world {
	// Each test has a stream of its own, so that it can be replayed alone.
	rng := rand.New(rand.NewPCG(s.seed, uint64(crc32.ChecksumIEEE([]byte(t.Name())))))
	w := &world{t: t, backend: backend, comms: comms, rng: rng, drive: patiently, hosts: make([]int, len(comms))}
	w.device = s.Device
	for rank, comm := range comms {
		if s.Host != nil {
			w.hosts[rank] = s.Host(rank, len(comms))
		}
		require.Equal(t, [2]int{rank, len(comms)}, [2]int{comm.Rank(), comm.Size()}, "rank and size")
	}
	t.Cleanup(func() { w.must(func(rank int) error { return comms[rank].Close() }) })
	return w
}

// eachWorld runs a subtest in a new world of each size, but with -short not the largest.
func (s *suite) eachWorld(t *testing.T, sizes []int, test func(*world)) {
	if s.Device != nil {
		sizes = deviceSizes(sizes)
	}
	for _, size := range sizes {
		if size >= 64 && testing.Short() {
			continue
		}
		t.Run(fmt.Sprintf("ranks=%d", size), func(t *testing.T) { test(s.newWorld(t, size)) })
	}
}

func (w *world) size() int { return len(w.comms) }

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// together runs f(0) to f(n-1) at once, and returns their errors.
func together(n int, f func(i int) error) []error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = f(i) })
	}
	wg.Wait()
	return errs
}

// must runs f on every rank at once, and ends the test if any fails.
func (w *world) must(f func(rank int) error) {
	w.t.Helper()
	require.NoError(w.t, errors.Join(together(w.size(), func(rank int) error {
		err := f(rank)
		if err != nil {
			err = fmt.Errorf("on rank %d: %w", rank, err)
			w.comms[rank].Abort(err) // spares the others a wait
		}
		return err
	})...))
}

// do runs ops on one rank, side by side, to their ends.
func (w *world) do(rank int, ops ...*backends.Op) error {
	if w.device != nil && len(ops) > 1 {
		ops = batchOf(ops)
	}
	started := make([]backends.Execution, len(ops))
	for i, op := range ops {
		var err error
		if started[i], err = w.comms[rank].Start(op); err != nil {
			return err
		}
	}
	if len(started) == 1 {
		return w.drive(started[0])
	}
	return inTurns(0, started...)
}

func patiently(e backends.Execution) error { return inTurns(hang/10, e) }

// inTurns advances each execution in turn until all have ended.
func inTurns(patience time.Duration, running ...backends.Execution) error {
	var errs []error
	for start := time.Now(); len(running) > 0; runtime.Gosched() {
		if time.Since(start) > hang {
			_, awaited := running[0].Awaited()
			return fmt.Errorf("%d operations hang, the first waiting for %s", len(running), awaited)
		}
		running = slices.DeleteFunc(running, func(e backends.Execution) bool {
			done, err := e.Advance(patience)
			if err != nil && !done {
				done, err = true, fmt.Errorf("an error came without done: %s", err.Error())
			}
			if err != nil {
				errs = append(errs, err)
			}
			return done
		})
	}
	return errors.Join(errs...)
}

// handedAround calls Advance from a new goroutine each time, with no patience.
type handedAround struct{ backends.Execution }

func (h handedAround) Advance(time.Duration) (done bool, err error) {
	var wg sync.WaitGroup
	wg.Go(func() { done, err = h.Execution.Advance(0) })
	wg.Wait()
	return done, err
}

// requireFault checks the class of err, and that it blames exactly the ranks given.
func requireFault(t *testing.T, err, class error, ranks ...int) {
	t.Helper()
	require.ErrorIs(t, err, class)
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, ranks, fault.Ranks, "%v", err)
	for _, rank := range ranks {
		require.Regexp(t, fmt.Sprintf(`rank %d\b`, rank), err.Error())
	}
}

func (s *suite) config(rank, size int) backends.Config {
	if s.Config == nil {
		return backends.Config{}
	}
	return s.Config(rank, size)
}

// large is a number of bytes that is beyond every threshold, and a multiple of none.
func (s *suite) large() int { return 2*slices.Max(s.Thresholds) + 112 }

func batchOf(messages []*backends.Op) []*backends.Op {
	launch := new(backends.Launch)
	for _, m := range messages {
		launch.Messages = append(launch.Messages, *m)
	}
	return []*backends.Op{{Kind: backends.Batch, Launch: launch}}
}

// deviceSizes keeps worlds small, as each rank is a process.
func deviceSizes(sizes []int) (small []int) {
	for _, size := range sizes {
		switch {
		case size <= 4:
			small = append(small, size)
		case size < 64 && !slices.Contains(small, 3):
			small = append(small, 3)
		}
	}
	return small
}

// onHost runs a case of what a device does not promise, or leaves to its host.
func (s *suite) onHost(t *testing.T, name string, test func(*testing.T)) {
	if s.Device == nil {
		t.Run(name, test)
	}
}

func (w *world) ownArithmetic() bool { return w.device != nil && w.device.OwnArithmetic }

func (w *world) fastPath(rank int) fastpath.Path { return w.comms[rank].(fastpath.Provider).FastPath() }
