package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/p2p"
	"lccl/internal/ranks"
	"lccl/internal/tags"
)

// allListen is what ranks pass on unless one cannot listen. Then it is that rank.
const allListen = -1

// ListenTogether opens a child's port, and returns once all its ranks have, since a rank refuses calls until then.
// They tell each other up and down a binomial tree, by messages of the parent, which start sends and receives.
// Nothing that happens here fails the parent. Errors are in the child's terms, unless they are the parent's own.
func (b *Builder) ListenTogether(ctx context.Context, start func(*backends.Op) (backends.Execution, error)) (err error) {
	_, own := b.Listen()
	deaf, me, n := int64(allListen), b.Rank, len(b.members)
	if own != nil {
		deaf = int64(me)
	}
	tag := tags.Own("subgroup", string(b.Clique.ID))
	pass := func(kind backends.Kind, peer int) {
		if err != nil || peer >= n {
			return
		}
		word := []int64{deaf}
		op := &backends.Op{Kind: kind, DType: backends.Int64, Peer: b.members[peer], Tag: tag, Optional: true}
		if kind == backends.Send {
			op.In = backends.Slice(word)
		} else {
			op.Out = backends.Slice(word)
		}
		if err = runMessage(ctx, start, op, peer); err == nil {
			deaf = max(deaf, word[0])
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
	if err == nil && deaf != allListen {
		err = backends.Faultf(backends.ErrPeerLost, []int{int(deaf)}, "rank %d cannot listen", deaf)
	}
	return cmp.Or(own, err)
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
