package processgroup

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/store"
)

// An eager communicator checks its caller against the contract of a [backends.Overlapper], and takes
// every liberty that it gives: a collective reads its input as it starts, and spoils its output as soon
// as an earlier one is advanced. The real operation runs in shared memory once it is the oldest.
type eager struct {
	backends.Communicator
	t *testing.T

	mu        sync.Mutex
	underWay  []*eagerRun
	numbered  uint64
	advancing bool
	rewinds   []uint64 // how many collectives had ended at each
}

type eagerRun struct {
	backends.Execution // nil until it is the oldest
	comm               *eager
	op                 backends.Op
	holds              int
	spoilt             bool
}

type eagerBackend struct {
	backends.Collectives
	t *testing.T
}

func newEagerWorld(t *testing.T, size int) world {
	w := meet(t, store.NewMemory(), size, Options{Backend: eagerBackend{lccl.New(), t}})
	t.Cleanup(func() {
		for _, g := range w {
			rewinds := g.comm.(*eager).rewinds
			assert.LessOrEqual(t, len(rewinds), 1)
			assert.Equal(t, w[0].comm.(*eager).rewinds, rewinds)
		}
	})
	return w
}

func (b eagerBackend) NewCommunicators(ctx context.Context, c backends.Clique, ranks []backends.LocalRank) ([]backends.Communicator, error) {
	comms, err := b.Collectives.NewCommunicators(ctx, c, ranks)
	for i, comm := range comms {
		comms[i] = &eager{Communicator: comm, t: b.t}
	}
	return comms, err
}

func (*eager) Overlaps(op *backends.Op) bool { return op.Kind != backends.AllToAll }

func (c *eager) Start(op *backends.Op) (backends.Execution, error) {
	if !op.Kind.IsCollective() {
		return c.Communicator.Start(op)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.numbered++
	assert.Equal(c.t, c.numbered, op.Seq)
	for _, earlier := range c.underWay {
		assert.True(c.t, c.Overlaps(op) && c.Overlaps(&earlier.op), "#%d is not alone", op.Seq)
		assert.False(c.t, op.Out.Overlaps(earlier.op.Out), "#%d writes what #%d writes", op.Seq, earlier.op.Seq)
	}
	r := &eagerRun{comm: c, op: *op}
	if op.Held {
		r.op.Held, r.holds = false, 1
	}
	if op.In.Size() > 0 && op.Kind != backends.Broadcast {
		input := make([]byte, op.In.Size())
		op.In.Load(input, 0)
		r.op.In, _ = backends.Bytes(input, op.DType)
	}
	c.underWay = append(c.underWay, r)
	return r, nil
}

func (c *eager) Rewind() {
	c.mu.Lock()
	defer c.mu.Unlock()
	assert.False(c.t, c.advancing)
	for _, r := range c.underWay {
		assert.True(c.t, r.holds > 0 && !r.spoilt, "#%d is not held", r.op.Seq)
	}
	c.numbered -= uint64(len(c.underWay))
	c.underWay, c.rewinds = nil, append(c.rewinds, c.numbered)
}

// holds returns how often each collective that is under way is held.
func (c *eager) holds() (counts []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.underWay {
		counts = append(counts, r.holds)
	}
	return counts
}

func (r *eagerRun) Advance(patience time.Duration) (done bool, err error) {
	c := r.comm
	c.mu.Lock()
	assert.True(c.t, !c.advancing && c.underWay[0] == r, "#%d is not the oldest", r.op.Seq)
	assert.True(c.t, r.holds == 0 || c.Err() != nil, "#%d is advanced while it is held", r.op.Seq)
	for _, later := range c.underWay[1:] {
		if later.holds == 0 && !later.spoilt && later.op.Kind != backends.Broadcast {
			later.op.Out.Store(bytes.Repeat([]byte{0x55}, later.op.Out.Size()), 0)
			later.spoilt = true
		}
	}
	c.advancing = true
	c.mu.Unlock()

	if r.Execution == nil {
		r.Execution, err = c.Communicator.Start(&r.op)
	}
	if done = err != nil; !done {
		done, err = r.Execution.Advance(patience)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.advancing = false; done {
		c.underWay = c.underWay[1:]
	}
	return done, err
}

func (r *eagerRun) Hold() bool {
	r.comm.mu.Lock()
	defer r.comm.mu.Unlock()
	if r.spoilt || r.Execution != nil {
		return false
	}
	r.holds++
	return true
}

func (r *eagerRun) Release() {
	c := r.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	assert.True(c.t, r.holds > 0 && slices.Contains(c.underWay, r), "#%d is released, but not held", r.op.Seq)
	r.holds--
}
