package bootstrap

import (
	"context"
	"errors"
	"math/bits"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/p2p"
	"lccl/internal/ranks"
	"lccl/internal/tags"
)

// ListenTogether opens a child's port, and returns once all its ranks have, since a rank refuses calls until then.
// They tell each other up and down a binomial tree, by empty messages of the parent, which start sends and receives.
// Nothing that happens here fails the parent. Errors are in the child's terms, unless they are the parent's own.
func (b *Builder) ListenTogether(ctx context.Context, start func(*backends.Op) (backends.Execution, error)) (err error) {
	me, n := b.Rank, len(b.members)
	if _, err := b.Listen(); err != nil {
		return err
	}
	// The parent would fail if it could not open a link for these messages.
	if err := b.Node.CheckDescriptors(bits.Len(uint(n)) + 1); err != nil {
		return err
	}
	tag := tags.Own("subgroup", string(b.Clique.ID))
	pass := func(kind backends.Kind, peer int) {
		if err == nil && peer < n {
			err = runMessage(ctx, start, &backends.Op{Kind: kind, DType: backends.Uint8, Peer: b.members[peer], Tag: tag, Optional: true}, peer)
		}
	}
	span := 1
	for ; span < n && me&span == 0; span *= 2 {
		pass(backends.Recv, me+span)
	}
	if me > 0 {
		pass(backends.Send, me-span)
		pass(backends.Recv, me-span)
	}
	for span /= 2; span > 0; span /= 2 {
		pass(backends.Send, me+span)
	}
	return err
}

// runMessage gives up when ctx ends. A send then stays with the parent, where no other receive can match it.
func runMessage(ctx context.Context, start func(*backends.Op) (backends.Execution, error), op *backends.Op, peer int) error {
	const lookEvery = 20 * time.Millisecond
	execution, err := start(op)
	for done := err != nil; !done; {
		if done, err = execution.Advance(lookEvery); !done && ctx.Err() != nil {
			p2p.Withdraw(execution)
			return connecting.GivenUp(ctx, []int{peer}, ranks.List([]int{peer}))
		}
	}
	if fault, ok := errors.AsType[*backends.Fault](err); ok && errors.Is(err, backends.ErrPeerLost) && len(fault.Ranks) == 1 && fault.Ranks[0] == op.Peer {
		return backends.Faultf(fault.Class, []int{peer}, "rank %d is no longer in the group from which this one is made", peer)
	}
	return err
}
