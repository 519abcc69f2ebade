package membership

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"lccl/backends"
	"lccl/backends/lccl/internal/shm"
)

// A report is a failure on its way to the other ranks.
type report struct {
	From   int
	Class  int // an index into classes
	Ranks  []int
	Detail string
}

// classes are those that a report can carry. Any other failure is an abort to the ranks that hear of it.
var classes = []error{
	backends.ErrAborted, backends.ErrMismatch, backends.ErrTimeout, backends.ErrPeerLost, backends.ErrDied,
	backends.ErrSystem, backends.ErrUnreachable, backends.ErrUnsupported,
}

func encodeReport(cause error, from int) []byte {
	r := report{From: from, Ranks: []int{from}, Detail: cause.Error()}
	if fault, ok := errors.AsType[*backends.Fault](cause); ok && slices.Contains(classes, fault.Class) {
		r.Class, r.Detail = slices.Index(classes, fault.Class), fault.Detail
		if len(fault.Ranks) > 0 {
			r.Ranks = fault.Ranks
		}
	}
	for {
		encoded, _ := json.Marshal(r) // numbers and a string cannot fail
		if len(encoded) <= shm.ReportSize {
			return encoded
		}
		if len(r.Ranks) > shm.MaxRanks {
			r.Ranks = r.Ranks[:shm.MaxRanks]
		} else {
			r.Detail = r.Detail[:len(r.Detail)*3/4] + "…"
		}
	}
}

func decodeReport(encoded []byte, size int) error {
	var r report
	outside := func(rank int) bool { return rank < 0 || rank >= size }
	if json.Unmarshal(encoded, &r) != nil || r.Class < 0 || r.Class >= len(classes) || slices.ContainsFunc(r.Ranks, outside) {
		return backends.Faultf(backends.ErrAborted, nil, "another rank failed, and its report cannot be read")
	}
	const by = " [reported by rank "
	if !strings.Contains(r.Detail, by) { // else it has been passed on from a subgroup
		r.Detail += fmt.Sprint(by, r.From, "]")
	}
	return &backends.Fault{Class: classes[r.Class], Ranks: r.Ranks, Detail: r.Detail}
}
