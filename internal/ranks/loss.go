package ranks

import (
	"errors"
	"slices"

	"lccl/backends"
)

// LossAmong returns err, a group's failure, in the terms of a new group of members, which are ranks of that one.
// It returns nil unless err is the loss of a member. Group is what the message calls the group that has failed.
func LossAmong(members []int, err error, group string) error {
	fault, ok := errors.AsType[*backends.Fault](err)
	if !ok || !errors.Is(fault, backends.ErrPeerLost) {
		return nil
	}
	lost := slices.IndexFunc(members, func(r int) bool { return slices.Contains(fault.Ranks, r) })
	if lost < 0 {
		return nil
	}
	return backends.Faultf(fault.Class, []int{lost},
		"rank %d, which is rank %d of %s, is lost there: %s", lost, members[lost], group, fault.Detail)
}
