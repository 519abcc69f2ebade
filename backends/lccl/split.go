package lccl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/lccl/internal/auth"
)

// splitShape marks the exchanges of a split, so that they match no user's all-gather.
const splitShape = 0x73706c6974

// split makes one rank's share of a split. It returns nil for NoColor. The new
// clique keeps its parent's hosts and settings, and the parent carries what a store would.
func split(ctx context.Context, s backends.Split) (*communicator, error) {
	parent := s.Parent.(*communicator)
	parent.splits++
	choices := make([]int64, 2*parent.Size())
	if err := gatherFor(ctx, parent, []int64{int64(s.Color), int64(s.Key)}, choices); err != nil {
		return nil, err
	}
	if s.Color == backends.NoColor {
		_, err := parent.shareContact(ctx, contact{})
		return nil, err
	}
	var members []int
	for r := range parent.Size() {
		if choices[2*r] == int64(s.Color) {
			members = append(members, r)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(choices[2*a+1], choices[2*b+1]) })

	b := parent.childOf("split", fmt.Append(nil, parent.splits, s.Color), members)
	defer b.discard()
	var mine contact
	if len(b.placement.hosts) > 1 {
		mine, _ = b.ownContact() // a failure comes back below, as it does to the others
	}
	contacts, err := parent.shareContact(ctx, mine)
	if err != nil {
		return nil, err
	}
	var chosen []contact
	if contacts != nil {
		for _, r := range members {
			chosen = append(chosen, contacts[r])
		}
	}
	child, err := b.connectChild(ctx, chosen)
	if err != nil {
		err = inParentsTerms(err, members)
		parent.Abort(err)
	}
	return child, err
}

func gatherFor[T backends.Element](ctx context.Context, c *communicator, mine, all []T) error {
	in, out := backends.Slice(mine), backends.Slice(all)
	return connecting.Run(ctx, c, &backends.Op{Kind: backends.AllGather, DType: in.DType(), Shape: splitShape, In: in, Out: out})
}

// childOf returns the builder of a clique of some of c's ranks. Kind and name tell it from c's other children.
func (c *communicator) childOf(kind string, name []byte, members []int) *builder {
	// Every member derives the same new id, which no stranger can.
	child := backends.Clique{ID: auth.NewSecret(c.clique.ID, "").Derive(kind, name)}
	for _, r := range members {
		child.Incarnations = append(child.Incarnations, c.clique.Incarnations[r])
	}
	b := newBuilder(c.host.tuning, child, slices.Index(members, c.rank), c.settings)
	b.placement = place(len(members), func(rank int) int { return c.placement.host[members[rank]] })
	b.oneMachine = c.remote == nil || c.remote.node.OneMachine
	return b
}

// shareContact returns every rank's contact, or nothing if all are on one host.
func (c *communicator) shareContact(ctx context.Context, mine contact) ([]contact, error) {
	if c.remote == nil {
		return nil, nil
	}
	all := make([]byte, contactSize*c.Size())
	if err := gatherFor(ctx, c, mine.padded(), all); err != nil {
		return nil, err
	}
	return decodeContacts(slices.Collect(slices.Chunk(all, contactSize))), nil
}

// contactSize has room for a dozen IPv6 addresses, or a failure.
const contactSize = 2048

func (c contact) padded() []byte {
	encoded, _ := json.Marshal(c) // addresses and a string cannot fail
	padded := bytes.Repeat([]byte(" "), contactSize)
	copy(padded, encoded)
	return padded
}

func decodeContacts(encoded [][]byte) []contact {
	contacts := make([]contact, len(encoded))
	for r := range contacts {
		if err := json.Unmarshal(encoded[r], &contacts[r]); err != nil {
			contacts[r] = contact{Failure: "its addresses are unreadable"}
		}
	}
	return contacts
}

func (b *builder) connectChild(ctx context.Context, contacts []contact) (_ *communicator, err error) {
	var addresses [][]netip.AddrPort
	if len(b.placement.hosts) > 1 {
		if addresses, err = addressesOf(contacts); err != nil {
			return nil, err
		}
	}
	if err := b.attachKnown(ctx); err != nil {
		return nil, err
	}
	return b.finish(ctx, addresses)
}

// inParentsTerms renumbers the ranks that a new clique's error blames.
func inParentsTerms(err error, members []int) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if !ok {
		return err
	}
	var blamed []int
	for _, r := range fault.Ranks {
		blamed = append(blamed, members[r])
	}
	slices.Sort(blamed)
	return backends.Faultf(fault.Class, blamed, "in the new group, whose ranks are the old %v: %s", members, fault.Detail)
}
