package clique

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"strings"

	"lccl/backends"
	"lccl/internal/incarnation"
	"lccl/internal/ranks"
)

// Self returns this process's incarnation, which is random and never zero.
func Self() backends.Incarnation { return incarnation.Self() }

// A Member is one rank of a clique.
type Member struct {
	// ID is the member's number in the whole job.
	ID int
	// Incarnation is that of the process in which the member lives.
	Incarnation backends.Incarnation
}

// A Key names a clique. Keys can be compared with == and used in maps.
type Key struct {
	tag string
	// members has each ID and incarnation, big-endian so that strings sort as the numbers do.
	members string
}

const memberBytes = 16

// NewKey returns the key of the clique whose rank i is members[i]. The tag
// tells apart cliques of the same members.
func NewKey(tag string, members ...Member) (Key, error) {
	if len(members) == 0 {
		return Key{}, invalidf("a clique needs at least one member")
	}
	packed := make([]byte, 0, len(members)*memberBytes)
	seen := make(map[int]bool, len(members))
	for rank, m := range members {
		switch {
		case m.ID < 0:
			return Key{}, invalidf("rank %d has the negative id %d", rank, m.ID)
		case m.Incarnation == 0:
			return Key{}, invalidf("rank %d has no incarnation", rank)
		case seen[m.ID]:
			return Key{}, invalidf("member %d is listed twice", m.ID)
		}
		seen[m.ID] = true
		packed = binary.BigEndian.AppendUint64(packed, uint64(m.ID))
		packed = binary.BigEndian.AppendUint64(packed, uint64(m.Incarnation))
	}
	return Key{tag: tag, members: string(packed)}, nil
}

// Members returns the members, in rank order.
func (k Key) Members() []Member {
	members := make([]Member, k.size())
	for rank := range members {
		members[rank] = k.member(rank)
	}
	return members
}

func (k Key) size() int { return len(k.members) / memberBytes }

func (k Key) member(rank int) Member {
	packed := []byte(k.members[rank*memberBytes:][:memberBytes])
	return Member{int(binary.BigEndian.Uint64(packed)), backends.Incarnation(binary.BigEndian.Uint64(packed[8:]))}
}

// Compare is the order in which to acquire cliques that are held together: runs
// that all follow it cannot deadlock. It is the same in every process. Larger
// cliques come first, and so parents before their children; cliques of one size
// are ordered by their members, then by their tags.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(other.size(), k.size()), cmp.Compare(k.members, other.members), cmp.Compare(k.tag, other.tag))
}

// String returns the tag and the first few members' ids, such as `"dp"[0 2 4]`.
func (k Key) String() string {
	const maxListed = 8
	var ids []string
	for rank := range min(k.size(), maxListed) {
		ids = append(ids, fmt.Sprint(k.member(rank).ID))
	}
	if more := k.size() - len(ids); more > 0 {
		ids = append(ids, fmt.Sprintf("and %d more", more))
	}
	return fmt.Sprintf("%q[%s]", k.tag, strings.Join(ids, " "))
}

// ranksWhere returns the ranks whose incarnations match, ascending.
func (k Key) ranksWhere(match func(backends.Incarnation) bool) []int {
	var found []int
	for rank := range k.size() {
		if match(k.member(rank).Incarnation) {
			found = append(found, rank)
		}
	}
	return found
}

// loss returns the fault that names k's dead ranks, or nil if it has none.
func (k Key) loss(dead map[backends.Incarnation]bool) error {
	lost := k.ranksWhere(func(i backends.Incarnation) bool { return dead[i] })
	if len(lost) == 0 {
		return nil
	}
	return backends.Faultf(backends.ErrPeerLost, lost, "%s died", ranks.List(lost))
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, format, args...)
}
