// Package reconfigure has the handles by which a framework names the processes of a group that it makes anew.
// Any goroutine may call any function.
package reconfigure

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"lccl/backends"
	"lccl/internal/entropy"
)

// A handle is "lccl:1:RANK:NONCE", where 1 is the format's version and RANK the global rank that the process started with.
// The fields have fixed widths, so that handles sort by rank. The nonce tells a restarted rank from the one that it replaces.
var format = regexp.MustCompile(`^lccl:1:([0-9]{9}):[0-9a-f]{16}$`)

const largestRank = 999_999_999

// NewHandle returns a handle that no other process has.
func NewHandle(globalRank int) (string, error) {
	if globalRank < 0 || globalRank > largestRank {
		return "", invalidf("the global rank %d is not from 0 to %d", globalRank, largestRank)
	}
	return fmt.Sprintf("lccl:1:%09d:%016x", globalRank, entropy.Uint64()), nil
}

// Members returns the position of own among handles, which is its rank in the new group, and each
// member's global rank. Those are nil if several processes have started with the same.
func Members(own string, handles []string) (rank int, globalRanks []int, err error) {
	for _, handle := range handles {
		fields := format.FindStringSubmatch(handle)
		if fields == nil {
			return 0, nil, invalidf("%.80q is not a handle from this version of lccl", handle)
		}
		globalRank, _ := strconv.Atoi(fields[1]) // it is nine digits
		globalRanks = append(globalRanks, globalRank)
	}
	switch rank = slices.Index(handles, own); {
	case repeats(handles):
		return 0, nil, invalidf("a handle is given twice")
	case rank < 0:
		return 0, nil, invalidf("this rank's own handle is not among the %d given", len(handles))
	case repeats(globalRanks):
		return rank, nil, nil
	}
	return rank, globalRanks, nil
}

func repeats[T int | string](all []T) bool {
	return len(slices.Compact(slices.Sorted(slices.Values(all)))) < len(all)
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, "reconfigure: "+format, args...)
}
