package fingerprint

import (
	"encoding/binary"
	"fmt"
	"slices"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/ranks"
)

// A Fingerprint is what all ranks must agree on about a collective.
type Fingerprint struct {
	Seq   uint32 // the low bits of the operation's number
	Call  uint64 // the kind, dtype, reduce op, compression and root
	Count uint64 // of elements
	Shape uint64 // a digest of the rest
}

// unevenParts stands for the count of an operation whose parts differ in length.
const unevenParts = 1<<64 - 1

// fromCallback is the bit of a fingerprint's call for [backends.Op.FromCallback].
const fromCallback = 1 << 24

// compressionShift places [backends.Op.Compression] in a fingerprint's call.
const compressionShift = 25

// Of returns op's fingerprint, and its parts' lengths if the
// fingerprint has only a digest of them.
func Of(op *backends.Op) (f Fingerprint, counts []int) {
	f.Seq = uint32(op.Seq)
	f.Call = CallOf(op.Kind, op.DType, op.Reduce, op.Peer) | uint64(op.Compression)<<compressionShift
	if op.FromCallback {
		f.Call |= fromCallback
	}
	f.Shape = op.Shape
	switch op.Kind {
	case backends.Broadcast, backends.AllReduce, backends.Reduce:
		f.Count = uint64(op.In.Len())
	case backends.AllGather:
		f.Count, counts = uint64(op.In.Len()), op.OutCounts
	case backends.ReduceScatter:
		f.Count, counts = uint64(op.Out.Len()), op.InCounts
	case backends.SparseAllReduce:
		f.Count = uint64(op.Sparse.Width)
	default:
		// No rank knows all the parts of a gather, scatter or all-to-all. They are compared pair by pair.
	}
	if counts == nil || slices.Min(counts) == slices.Max(counts) {
		return f, nil
	}
	f.Count, f.Shape = unevenParts, digest.Of(op.Shape, counts...)
	return f, counts
}

// CallOf returns a Fingerprint's Call.
func CallOf(kind backends.Kind, dtype backends.DType, reduce backends.ReduceOp, root int) uint64 {
	return uint64(kind) | uint64(dtype)<<8 | uint64(reduce)<<16 | uint64(root)<<32
}

// Kind returns the kind of the collective.
func (f Fingerprint) Kind() backends.Kind { return backends.Kind(f.Call) }

// Name returns, for instance, "all_reduce #41". Near is any nearby operation's full number.
func (f Fingerprint) Name(near uint64) string {
	seq := near + uint64(int32(f.Seq-uint32(near)))
	if seq == 0 { // the engine's own operations have no number
		return "connecting"
	}
	return fmt.Sprintf("%v #%d", f.Kind(), seq)
}

// A Claim is one rank's account of a collective.
type Claim struct {
	Rank int
	Fingerprint
	Counts []int64 // the parts' lengths, where they are uneven and known
}

func (c Claim) describe(near uint64) string {
	text := c.Name(near)
	dtype, reduce := backends.DType(c.Call>>8), backends.ReduceOp(c.Call>>16)
	switch kind := c.Kind(); {
	case kind == backends.Barrier:
	case kind.Traits().Pairwise:
		text += fmt.Sprintf(" of %v", dtype)
	case kind == backends.SparseAllReduce:
		text += fmt.Sprintf(" of rows of %d %v", c.Count, dtype)
	case c.Count == unevenParts && c.Counts != nil:
		text += fmt.Sprintf(" of parts of %v %v", c.Counts, dtype)
	case c.Count == unevenParts:
		text += fmt.Sprintf(" of uneven parts of %v", dtype)
	case kind == backends.AllGather || kind == backends.ReduceScatter:
		text += fmt.Sprintf(" of parts of %d %v", c.Count, dtype)
	default:
		text += fmt.Sprintf(" of %d %v", c.Count, dtype)
	}
	if reduce != 0 {
		text += fmt.Sprintf(" with %v", reduce)
	}
	if compression := backends.Compression(uint32(c.Call) >> compressionShift); compression != 0 {
		text += fmt.Sprintf(" compressed to %v", compression)
	}
	if c.Kind().Traits().HasPeer {
		text += fmt.Sprintf(" and root %d", c.Call>>32)
	}
	if c.Call&fromCallback != 0 {
		text += ", from a callback that has no fixed place in the group's order"
	}
	return text
}

// Disagreement returns the error for claims that are not all alike. It blames
// those that differ from the commonest, if most of the size ranks are seen to
// share that. If not, either side may be the one that is wrong.
func Disagreement(claims []Claim, near uint64, size int) error {
	slices.SortFunc(claims, func(a, b Claim) int { return a.Rank - b.Rank })
	votes := map[Fingerprint]int{}
	for _, c := range claims {
		votes[c.Fingerprint]++
	}
	usual := slices.MaxFunc(claims, func(a, b Claim) int { return votes[a.Fingerprint] - votes[b.Fingerprint] })
	odd := slices.DeleteFunc(slices.Clone(claims), func(c Claim) bool { return c.Fingerprint == usual.Fingerprint })
	var culprits []int
	for _, c := range odd {
		culprits = append(culprits, c.Rank)
	}

	theirs, ours := odd[0].describe(near), usual.describe(near)
	if theirs == ours {
		ours = "the same with tensors of other shapes"
	}
	detail := fmt.Sprintf("rank %d called %s, but rank %d called %s", odd[0].Rank, theirs, usual.Rank, ours)
	if len(odd) > 1 {
		detail += fmt.Sprintf(" (%s differ from rank %d)", ranks.List(culprits), usual.Rank)
	}
	if 2*votes[usual.Fingerprint] <= size {
		culprits = append(culprits, usual.Rank)
		slices.Sort(culprits)
	}
	return &backends.Fault{Class: backends.ErrMismatch, Ranks: culprits, Detail: detail}
}

// PairDisagreement returns the error for a part whose two ends give different lengths.
func PairDisagreement(from, to int, sent, expected int64, dtype backends.DType) error {
	return backends.Faultf(backends.ErrMismatch, slices.Compact([]int{min(from, to), max(from, to)}),
		"rank %d sends %d %v to rank %d, which expects %d", from, sent, dtype, to, expected)
}

// BalanceOf returns what rank's two parts with peer add to its balance.
//
// In a gather, scatter or all-to-all, no rank knows all the parts' lengths. So each adds a digest
// of each part that it sends, and subtracts one for each that it expects. If both ends of
// every part agree, the ranks' balances add up to zero.
func BalanceOf(rank, peer, sent, expected int) uint64 {
	return digest.Of(0, rank<<32|peer, sent) - digest.Of(0, peer<<32|rank, expected)
}

// ErrUnequalParts is for balances that do not add up although no pair is seen to disagree.
var ErrUnequalParts = backends.Faultf(backends.ErrMismatch, nil, "the ranks disagree about the lengths of the parts")

// Size is the length of an encoded Fingerprint.
const Size = 4 + 3*8

// Encode writes f as it travels between hosts.
func (f Fingerprint) Encode(to *[Size]byte) {
	binary.LittleEndian.PutUint32(to[:], f.Seq)
	for i, word := range [...]uint64{f.Call, f.Count, f.Shape} {
		binary.LittleEndian.PutUint64(to[4+8*i:], word)
	}
}

// Decode is the inverse of Encode. Any bytes are some Fingerprint.
func Decode(encoded *[Size]byte) Fingerprint {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(encoded[4+8*i:]) }
	return Fingerprint{binary.LittleEndian.Uint32(encoded[:]), word(0), word(1), word(2)}
}
