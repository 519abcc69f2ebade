package lccl

import (
	"context"
	"fmt"
	"slices"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/internal/clock"
	"lccl/internal/tags"
)

// Subgroup returns a new communicator of members, in that order, which are the only ranks to
// call it. It runs no collective of c. Name tells it from their other subgroups.
func (c *communicator) Subgroup(ctx context.Context, name string, members []int) (backends.Communicator, error) {
	b := c.childOf("subgroup", fmt.Appendf(nil, "%q %v", name, members), members)
	defer b.discard()
	var contacts []contact
	if len(b.placement.hosts) > 1 {
		mine, _ := b.ownContact() // a failure comes back below, as it does to the others
		all := make([]byte, contactSize*len(members))
		copy(all[contactSize*b.rank:], mine.padded())
		if err := c.spread(ctx, tags.Own("subgroup", string(b.clique.ID)), members, all); err != nil {
			return nil, err
		}
		contacts = decodeContacts(slices.Collect(slices.Chunk(all, contactSize)))
	}
	child, err := b.connectChild(ctx, contacts)
	switch {
	case err == nil:
		return child, nil
	case len(members) == c.Size() && slices.IsSorted(members):
		return nil, err
	default:
		return nil, inParentsTerms(err, members)
	}
}

// spread is an all-gather in place among members, by messages up and down a binomial tree.
func (c *communicator) spread(ctx context.Context, tag int, members []int, all []byte) (err error) {
	me, n := slices.Index(members, c.rank), len(members)
	branch := func(root, span int) backends.Buffer {
		return backends.Slice(all[root*len(all)/n : min(root+span, n)*len(all)/n])
	}
	pass := func(op backends.Op, peer int) {
		if err == nil && peer < n {
			op.DType, op.Peer, op.Tag = backends.Uint8, members[peer], tag
			err = connecting.Run(ctx, c, &op)
		}
	}
	span := 1
	for ; span < n && me&span == 0; span *= 2 {
		pass(backends.Op{Kind: backends.Recv, Out: branch(min(me+span, n), span)}, me+span)
	}
	if me > 0 {
		pass(backends.Op{Kind: backends.Send, In: branch(me, span)}, me-span)
		pass(backends.Op{Kind: backends.Recv, Out: branch(0, n)}, me-span)
	}
	for span /= 2; span > 0; span /= 2 {
		pass(backends.Op{Kind: backends.Send, In: branch(0, n)}, me+span)
	}
	return err
}

// HasLeft reports whether rank is on this host, and has left in good order. It is not called during or after Close.
func (c *communicator) HasLeft(rank int) bool {
	return c.isLocal(rank) && c.bus.Left(c.placement.local[rank])
}

// Whereabouts returns a number for rank's host, and its process.
func (c *communicator) Whereabouts(rank int) (host int, process backends.Incarnation) {
	return c.placement.host[rank], c.clique.Incarnations[rank]
}

// Probe is a cheap Err, which may be 0.1 s late to see a death. It is not called during or after Close.
func (c *communicator) Probe() error {
	if err := c.health.probe(clock.Now()); err != nil {
		return c.health.fail(err)
	}
	return nil
}

// Heard is Probe, but does not look for deaths.
func (c *communicator) Heard() error { return c.health.err() }
