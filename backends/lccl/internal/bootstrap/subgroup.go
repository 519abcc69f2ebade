package bootstrap

import (
	"context"
	"math/bits"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/p2p"
	"lccl/internal/ranks"
	"lccl/internal/tags"
)

// ListenTogether opens a child's port, and returns once all its ranks have, since a rank refuses calls until then.
// They tell each other up and down a binomial tree, by empty messages of the parent, which start sends and receives.
// Nothing that happens here fails the parent. Errors are in the child's terms.
func (b *Builder) ListenTogether(ctx context.Context, start func(*backends.Op) (backends.Execution, error)) (err error) {
	me, n := b.Rank, len(b.members)
	if err := b.Listen(); err != nil {
		return err
	}
	// The parent would fail if it could not open a link for these messages.
	if err := checkDescriptors(bits.Len(uint(n)) + 1); err != nil {
		return backends.Faultf(backends.ErrSystem, []int{me}, "rank %d cannot connect to the others: %v", me, err)
	}
	tag := tags.Own("subgroup", string(b.Clique.ID))
	pass := func(kind backends.Kind, peer int) {
		if err == nil && peer < n {
			err = b.runMessage(ctx, start, &backends.Op{Kind: kind, DType: backends.Uint8, Peer: b.members[peer], Tag: tag, Optional: true}, peer)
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

// checkDescriptors returns an error unless the process can open so many more.
func checkDescriptors(count int) error {
	for range count {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
	}
	return nil
}

// runMessage gives up when ctx ends. A send then stays with the parent, where no other receive can match it.
func (b *Builder) runMessage(ctx context.Context, start func(*backends.Op) (backends.Execution, error), op *backends.Op, peer int) error {
	execution, err := start(op)
	if err == nil {
		var done bool
		if done, err = connecting.Await(ctx, execution); !done {
			p2p.Withdraw(execution)
			return connecting.GivenUp(ctx, []int{peer}, ranks.List([]int{peer}))
		}
	}
	if err != nil {
		return b.inChildsTerms(err)
	}
	return nil
}

// inChildsTerms explains an error of the parent's. It keeps its class only if it is the loss of a member.
func (b *Builder) inChildsTerms(err error) error {
	const parent = "the group from which this one is made"
	if loss := ranks.LossAmong(b.members, err, parent); loss != nil {
		return loss
	}
	return backends.Faultf(backends.ErrAborted, nil, "%s has failed: %v", parent, err)
}
