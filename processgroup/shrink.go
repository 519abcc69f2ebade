package processgroup

import (
	"cmp"
	"context"
	"slices"

	"lccl/backends"
)

// Shrink returns a group of the ranks that are left, in their old order. It
// needs no store. Every survivor calls it, and all get the same group, or an
// error. g fails, if it has not already, and is still to be closed.
//
// A rank that has died or left is not waited for, nor are those in exclude,
// which should be the same on every rank. Any other has the timeout to call, and
// is then left out. As such a rank may be alive, those that came must outnumber
// those that did not, or equal them and have the lowest rank.
//
// The name and the timeout are g's unless options has them; the backend and settings always are.
// [Group.GlobalRanks] tells who is left.
func (g *Group) Shrink(ctx context.Context, options Options, exclude ...int) (*Group, error) {
	child, err := g.shrink(ctx, options, exclude)
	if err != nil {
		return nil, withCause(ctx, g.opError("shrink", err))
	}
	return child, nil
}

func (g *Group) shrink(ctx context.Context, o Options, exclude []int) (*Group, error) {
	for _, r := range exclude {
		if r < 0 || r >= g.size || r == g.rank {
			return nil, invalidf("rank %d cannot exclude rank %d from a group of %d", g.rank, r, g.size)
		}
	}
	switch {
	case o.Timeout < 0:
		return nil, invalidf("the timeout is negative: %v", o.Timeout)
	case len(o.GlobalRanks) > 0:
		return nil, invalidf("global ranks cannot be given, as it is not known who is left")
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	}
	shrinker, ok := g.comm.(backends.Shrinker)
	if !ok {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "the backend cannot shrink a group")
	}
	shrunk, err := shrinker.Shrink(ctx, exclude, cmp.Or(o.Timeout, g.Timeout()))
	_ = g.Err() // so that g's queue ends, and its failure is recorded, even if nothing has met it yet
	if err != nil {
		return nil, err
	}
	oldRanks := shrunk.Members
	o.Name, o.Getenv = cmp.Or(o.Name, g.name), nil
	child, _ := newGroup(slices.Index(oldRanks, g.rank), len(oldRanks), g.bequeath(o, oldRanks)) // all were checked
	child.adopt(shrunk.Communicator, g.roster.child(shrunk.Name, oldRanks))
	if g.keepsNCCL(o) {
		child.nccl = g.nccl
		g.bequeathDevice(child, oldRanks)
	}
	return child, nil
}
