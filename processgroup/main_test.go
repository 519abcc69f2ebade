package processgroup

import (
	"context"
	"errors"
	"os"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/internal/subprocess"
	"lccl/store"
)

const (
	// hang bounds waits that should end at once, on a busy machine.
	hang = 30 * time.Second
	// brief is a timeout that is meant to pass.
	brief = 150 * time.Millisecond
)

func TestMain(m *testing.M) {
	subprocess.Main(subprocess.Mains{"victim": func(args []string) error { return runVictim(args[0]) }})
	goleak.VerifyTestMain(m)
}

// together runs body for 0 to n-1 at once.
func together(n int, body func(i int)) {
	watchdog := time.AfterFunc(2*hang, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		panic("a rank hangs")
	})
	defer watchdog.Stop()
	var running sync.WaitGroup
	for i := range n {
		running.Go(func() { body(i) })
	}
	running.Wait()
}

// A world is every rank of one group.
type world []*Group

func newWorld(t *testing.T, size int) world { return meet(t, store.NewMemory(), size, Options{}) }

func meet(t *testing.T, s store.Store, size int, options Options) world {
	t.Helper()
	options.Timeout = hang
	w, errs := make(world, size), make([]error, size)
	together(size, func(rank int) { w[rank], errs[rank] = New(t.Context(), s, rank, size, options) })
	require.NoError(t, errors.Join(errs...))
	t.Cleanup(func() { w.close(t) })
	return w
}

func (w world) each(body func(g *Group)) { together(len(w), func(rank int) { body(w[rank]) }) }

func (w world) close(t *testing.T) { w.each(func(g *Group) { assert.NoError(t, g.Close()) }) }

func (w world) assertUsable(t *testing.T) { w.each(func(g *Group) { assertUsable(t, g) }) }

func assertUsable(t *testing.T, g *Group) {
	t.Helper()
	count := []int64{1}
	assert.NoError(t, g.Do(t.Context(), AllReduce(Slice(count), Sum)))
	assert.EqualValues(t, g.Size(), count[0])
}

func start(t *testing.T, g *Group, r Request) *Work {
	t.Helper()
	w, err := g.Start(r)
	require.NoError(t, err)
	return w
}

// giveUp closes g without waiting for its work.
func giveUp(t *testing.T, g *Group) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := g.Shutdown(ctx); err != nil {
		assert.ErrorIs(t, err, backends.ErrClosed)
	}
}

// overBoth runs body with groups that use shared memory, and then TCP.
func overBoth(t *testing.T, body func(t *testing.T, newWorld func(size int) world)) {
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			getenv := func(name string) string { return map[string]string{"LCCL_TRANSPORT": transport}[name] }
			body(t, func(size int) world { return meet(t, store.NewMemory(), size, Options{Getenv: getenv}) })
		})
	}
}

// overAll is overBoth, and then with groups that overlap all that they may.
func overAll(t *testing.T, body func(t *testing.T, newWorld func(size int) world)) {
	overBoth(t, body)
	t.Run("eager", func(t *testing.T) { body(t, func(size int) world { return newEagerWorld(t, size) }) })
}

func zeros(n int) Buffer { return Slice(make([]int64, n)) }

func assertFault(t *testing.T, err, class error, ranks ...int) {
	t.Helper()
	var fault *backends.Fault
	if assert.ErrorIs(t, err, class) && assert.ErrorAs(t, err, &fault) {
		assert.Equal(t, ranks, fault.Ranks, "%v", err)
	}
}

// completion waits without lending the operation its goroutine, as Wait would.
func completion(w *Work) error {
	select {
	case <-w.Done():
	case <-time.After(hang):
	}
	return w.Err()
}
