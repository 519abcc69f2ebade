package relay

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
)

// A job is the proxy's share of one operation.
type job interface {
	// commands returns how many commands run orders.
	commands() int
	// run orders the last command only when it has no more need of the host communicator,
	// so an operation that has ended on the device has ended altogether.
	run(e *engine) error
	// patience returns the operation's timeout.
	patience() time.Duration
}

type engine struct {
	rank, size int
	host       gpu.Host
	cuts       cuts
	grace      time.Duration
	copier     *copier

	failure atomic.Pointer[error]
	proxy   sync.WaitGroup
	// aborted is closed once the streams have been let go.
	aborted  chan struct{}
	aborting sync.Once

	mu   sync.Mutex
	jobs []job // the proxy exists while there are any, and runs the first
}

// Connect returns this rank's engine. It serves every kind of operation but those on windows.
func Connect(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	return connect(ctx, s, &defaultTuning)
}

func connect(ctx context.Context, s *gpu.Setup, t *tuning) (gpu.Engine, error) {
	host, err := gpu.Subgroup(ctx, s.Host, "relay", nil)
	if err != nil {
		return nil, err
	}
	e := &engine{rank: s.Rank, size: len(s.Peers), host: host, cuts: t.cuts(len(s.Peers)), grace: t.grace, aborted: make(chan struct{})}
	err = s.Device.Do(func() (err error) {
		// A command has at most a copy in and a copy out for each rank.
		e.copier, err = newCopier(s, e.cuts.area, 2*e.size, t.lastTicket, e.err)
		return err
	})
	if err != nil {
		host.Abort(err)
		_ = host.Close() // it never fails
		return nil, err
	}
	return e, nil
}

func (e *engine) String() string {
	return fmt.Sprintf("lccl through %d KiB of pinned host memory", 2*depth*e.cuts.area>>10)
}

// onDevice returns how long the device waits in an operation, which is longer than the proxy does.
func (e *engine) onDevice(timeout time.Duration) time.Duration {
	return gpu.WithGrace(timeout, 2*e.grace)
}

// serve is the proxy. After a failure it leaves its jobs in place, so that no other starts.
func (e *engine) serve(j job) {
	for ; j != nil; j = e.nextJob() {
		err := e.run(j)
		if err == nil {
			continue
		}
		// The stream stays held, so that the program hears of the failure before it can read the output.
		e.fail(err)
		select {
		case <-e.aborted:
		case <-time.After(e.onDevice(j.patience())): // nobody is watching
			e.Abort(err)
		}
		return
	}
}

func (e *engine) run(j job) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = backends.Faultf(backends.ErrSystem, []int{e.rank}, "internal error in the relay: %v", p)
		}
	}()
	return j.run(e)
}

func (e *engine) nextJob() job {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.jobs[0] = nil
	if e.jobs = e.jobs[1:]; len(e.jobs) == 0 {
		return nil
	}
	return e.jobs[0]
}

func (e *engine) err() error {
	stopped := e.copier.isStopped() // first, since Abort stops it last
	if failure := e.failure.Load(); failure != nil {
		return *failure
	}
	if stopped {
		return backends.Faultf(backends.ErrTimeout, []int{e.rank}, "the GPU of rank %d gave up waiting for its own process", e.rank)
	}
	return nil
}

func (e *engine) Poll() (bool, error) { return true, e.err() }

// fail records the first failure, and tells the other ranks of it.
func (e *engine) fail(cause error) {
	if e.failure.CompareAndSwap(nil, &cause) {
		e.host.Abort(cause)
	}
}

// Abort records the failure before it lets the streams go, so whoever sees an operation
// end early finds the reason in Poll.
func (e *engine) Abort(cause error) {
	e.fail(cause)
	e.aborting.Do(func() {
		e.copier.dismiss()
		close(e.aborted)
	})
}

func (e *engine) Close(ctx context.Context) {
	// Either this rank has no operation left, or Abort came first.
	e.Abort(backends.Faultf(backends.ErrClosed, nil, "rank %d has left the group", e.rank))
	e.proxy.Wait()
	_ = e.host.Close() // it never fails
	e.copier.close(ctx)
}
