package nccl

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"lccl/backends"
	"lccl/backends/internal/gpu"
)

// A pair lets two ranks tell each other that a replayed send may have been cut short. A nil pair tells and hears nothing.
//
// An aborted kernel skips its copies but still says that it has made them, so the receiver's kernel ends
// well, with junk. If the group has failed, the receiver knows. But a rank may also leave in good order
// while its replay is unfinished. It then says so here before it aborts NCCL.
type pair struct {
	host gpu.Host
	// captured is set once a graph has a send, which may then be running at any time.
	captured atomic.Bool
}

func newPair(ctx context.Context, s *gpu.Setup) (*pair, error) {
	host, err := gpu.Subgroup(ctx, s.Host, "nccl pair", nil)
	if err != nil {
		return nil, err
	}
	return &pair{host: host}, nil
}

// capture is called before op enters a graph.
func (p *pair) capture(op *gpu.Op) {
	if p != nil && slices.ContainsFunc(op.Messages, func(m gpu.Message) bool { return m.IsSend }) {
		p.captured.Store(true)
	}
}

// leave tells the other rank, if a graph has a send.
func (p *pair) leave(rank int) {
	if p != nil && p.captured.Load() {
		p.host.Abort(backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d left in the middle of a send", rank))
	}
}

// heard returns what the other rank has told.
func (p *pair) heard() error {
	if p == nil {
		return nil
	}
	if err := p.host.Heard(); !errors.Is(err, backends.ErrClosed) {
		return err
	}
	return nil
}

func (p *pair) close() {
	if p != nil {
		_ = p.host.Close() // ours never fails
	}
}
