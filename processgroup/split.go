package processgroup

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"unsafe"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/recorder"
)

// NoColor lets a rank take part in [Group.Split] without joining a new group.
const NoColor = backends.NoColor

// A choice is what each rank brings to a split.
type choice struct {
	color, key, hasDevice int64
	names                 int64 // a digest of its [Options.GlobalRanks], or 0 if it gave none
}

func choiceBuffer(choices []choice) Buffer {
	return Slice(unsafe.Slice(&choices[0].color, 4*len(choices)))
}

// Split is a collective that needs no store: the ranks that give the same color
// form a new group, ordered by key and then by old rank. It returns nil for
// [NoColor]. Options that are zero are taken from g; the backend always is.
func (g *Group) Split(ctx context.Context, color, key int, options Options) (*Group, error) {
	if color < NoColor || options.Timeout < 0 {
		return nil, g.opError("split", invalidf("a negative color (%d) or timeout (%v)", color, options.Timeout))
	}
	if ctx.Err() != nil {
		return nil, g.opError("split", context.Cause(ctx))
	}
	mine, gpu := choice{color: int64(color), key: int64(key)}, g.connectedDevice()
	if gpu != nil && g.keepsNCCL(options) {
		mine.hasDevice = 1
	}
	if len(options.GlobalRanks) > 0 {
		mine.names = int64(digest.Of(0, options.GlobalRanks...) | 1)
	}
	choices := make([]choice, g.size)
	request := AllGather(Even(choiceBuffer(choices)), choiceBuffer([]choice{mine}))
	request.op.Shape, request.label = splitShape, recorder.Split
	g.keepDeadline(ctx, &request)
	w, err := g.Start(request)
	if err != nil {
		return nil, err
	}
	exchange, err := g.await(ctx, w)
	if err != nil {
		return nil, err
	}

	var child *Group
	err = g.exclusively(ctx, recorder.Split, func(ctx context.Context) (err error) {
		if err := compareNames(choices); err != nil {
			return err
		}
		if color == NoColor {
			_, err = g.backend.SplitCommunicators(ctx, []backends.Split{{Parent: g.comm, Color: NoColor}})
		} else {
			child, err = g.splitOff(ctx, membersOf(choices, color), exchange.Seq, options)
		}
		if err != nil || slices.ContainsFunc(choices, func(c choice) bool { return c.hasDevice == 0 }) {
			return err // the child connects its GPUs when it first needs them
		}
		if err = gpu.split(ctx, child, color); err != nil && child != nil {
			_ = child.queue.Fail(backends.Faultf(backends.ErrAborted, nil, "the split failed: %v", err))
			_ = child.Close() // the failure matters more
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return child, nil
}

// compareNames returns a mismatch if two ranks of one color name different members for their group.
func compareNames(choices []choice) error {
	first := map[int64]int{}
	for r, c := range choices {
		if c.names == 0 || c.color == NoColor {
			continue
		}
		if witness, seen := first[c.color]; !seen {
			first[c.color] = r
		} else if choices[witness].names != c.names {
			return backends.Faultf(backends.ErrMismatch, []int{witness, r},
				"rank %d and rank %d name different members for their new group", witness, r)
		}
	}
	return nil
}

// membersOf returns the old ranks that chose color, in their new order.
func membersOf(choices []choice, color int) (members []int) {
	for r, c := range choices {
		if c.color == int64(color) {
			members = append(members, r)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(choices[a].key, choices[b].key) })
	return members
}

func (g *Group) splitOff(ctx context.Context, oldRanks []int, seq uint64, o Options) (*Group, error) {
	// The other ranks are in the split by now, so this is too late to be ErrInvalid.
	if n := len(o.GlobalRanks); n != 0 && n != len(oldRanks) {
		return nil, backends.Faultf(backends.ErrMismatch, []int{g.rank},
			"rank %d gave %d global ranks, but %d ranks chose its color", g.rank, n, len(oldRanks))
	}
	o.Name = cmp.Or(o.Name, fmt.Sprintf("%s/%d.%d", g.name, seq, oldRanks[0]))
	child, err := newGroup(slices.Index(oldRanks, g.rank), len(oldRanks), g.bequeath(o, oldRanks))
	if err != nil {
		return nil, err
	}
	if g.keepsNCCL(o) {
		child.nccl = g.nccl
	}
	split := backends.Split{Parent: g.comm, Color: oldRanks[0], Key: child.rank, Config: backends.Config{Getenv: child.getenv}}
	made, err := g.backend.SplitCommunicators(ctx, []backends.Split{split})
	if err != nil {
		return nil, err
	}
	child.adopt(made[0], g.roster.child(fmt.Sprint("split ", seq), oldRanks))
	return child, nil
}
