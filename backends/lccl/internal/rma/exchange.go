package rma

import (
	"context"
	"io"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
)

// A Conn is an ordered stream to and from one rank. One Read and one Write may run at once.
type Conn interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// A Network is a communicator, as windows see it.
type Network interface {
	// Dial connects to peer's [Exchange.Serve]. An error that is no fault says, as the end of the connection does, that peer has died or left.
	Dial(ctx context.Context, peer int) (Conn, error)
	// Attend says, again and again, that an operation waits for peer. If its host stays silent, the communicator fails.
	Attend(peer int)
	// Left reports whether peer is known to have left, and whether it would be known without a connection.
	Left(peer int) (left, known bool)
	// Probe returns the communicator's failure, which may be a death that it has just found.
	Probe() error
	// Fail fails the communicator, which calls [Exchange.Stop], and returns its first cause.
	Fail(cause error) error
	// Behind says who is to blame for peer's absence, and why.
	Behind(peer int) (late []int, why string)
	// Manner is how to wait for a rank of this host.
	Manner() spin.Manner
}

const (
	// probeEvery is how often a waiting rank makes sure that the others are alive.
	probeEvery = 100 * time.Millisecond
	// verdictTime is how long a broken connection waits for the news of why. A rank
	// that goes because another has failed must not be blamed in its place.
	verdictTime = 300 * time.Millisecond
	// lingerTime is how long a rank that leaves goes on writing the puts that are done.
	lingerTime = 2 * time.Second
)

// Sizes are in bytes, and the same on all ranks.
type Sizes struct {
	// Frame is the largest payload, a multiple of every element size.
	Frame int
	// Uncached is the least that is copied past the cache.
	Uncached int
}

// An Exchange is one rank's windows, and its connections for them.
type Exchange struct {
	Sizes
	// Fabric may be set before there is a window.
	Fabric     Fabric
	network    Network
	rank, size int

	ctx     context.Context // ends at Stop, with its cause
	cancel  context.CancelCauseFunc
	running sync.WaitGroup

	// mu guards what follows. No other lock is taken under it, and Stop takes no other.
	mu      sync.Mutex
	windows map[uint32]*Window // those that are open
	origins map[int]*origin    // by target
	served  map[int]Conn       // by origin
}

// New returns the Exchange of rank, among size ranks.
func New(network Network, rank, size int, sizes Sizes) *Exchange {
	x := &Exchange{
		Sizes: sizes, network: network, rank: rank, size: size,
		windows: map[uint32]*Window{}, origins: map[int]*origin{}, served: map[int]Conn{},
	}
	x.ctx, x.cancel = context.WithCancelCause(context.Background())
	return x
}

// Start begins an operation on one of x's windows.
func (x *Exchange) Start(op *backends.Op) (backends.Execution, error) {
	// Ranks that only put may never have to wait, and must learn of a death all the same.
	if err := x.network.Probe(); err != nil {
		return nil, err
	}
	w := op.Access.Window.(*Window)
	switch {
	case op.Kind == backends.WaitSignal:
		return &wait{window: w, op: op}, nil
	case op.Kind == backends.Fence:
		w.fence()
		return finished{}, nil
	case op.Kind == backends.Quiet:
		w.fence()
		return x.quiet(), nil
	case w.shares[op.Peer].header == nil:
		return x.originFor(op.Peer).start(w, op), nil
	}
	if err := w.accessMapped(op); err != nil {
		return nil, x.network.Fail(err)
	}
	return finished{}, nil
}

// finished is an operation that Start has done all of.
type finished struct{}

func (finished) Advance(time.Duration) (bool, error) { return true, nil }
func (finished) Awaited() ([]int, string)            { return nil, "no rank" }

// originFor returns the connection to peer, and starts to make it if this is the first call.
func (x *Exchange) originFor(peer int) *origin {
	x.mu.Lock()
	defer x.mu.Unlock()
	o := x.origins[peer]
	if o == nil {
		o = newOrigin(x, peer)
		if x.origins[peer] = o; x.ctx.Err() == nil {
			x.running.Go(o.run)
		}
	}
	return o
}

// hasGone reports whether peer has left, and all that it sent has taken effect.
func (x *Exchange) hasGone(peer int) bool {
	left, known := x.network.Left(peer)
	if !left && !known {
		left = x.originFor(peer).ended.Load()
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	return left && x.served[peer] == nil
}

// Stop ends all waits and connections, and does not block.
func (x *Exchange) Stop(cause error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.cancel(cause)
	for _, w := range x.windows {
		w.own.header.bell.Ring()
	}
	for _, conn := range x.served {
		interrupt(conn)
	}
}

// Close follows Stop, and returns when nothing touches any window's memory.
func (x *Exchange) Close() { x.running.Wait() }
