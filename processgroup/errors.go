package processgroup

import (
	"errors"
	"fmt"
	"strings"

	"lccl/backends"
)

// An OpError is one rank's account of a failed operation. Test its class with
// [errors.Is] and the Err values of package backends; [errors.As] finds the
// [backends.Fault] that has the ranks at fault.
type OpError struct {
	Group string
	Rank  int
	// Op is an operation's name, such as "all_reduce", or "create".
	Op string
	// Seq is a collective's number, or 0 if it never got one.
	Seq uint64
	Err error

	globalRanks []int
}

func (e *OpError) Unwrap() error { return e.Err }

func (e *OpError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "lccl: group %s, rank %d, %s", e.Group, e.Rank, e.Op)
	if e.Seq != 0 {
		fmt.Fprintf(&text, " #%d", e.Seq)
	}
	fmt.Fprintf(&text, ": %v", e.Err)
	if fault, ok := errors.AsType[*backends.Fault](e.Err); ok {
		const shown = 8
		for _, r := range fault.Ranks[:min(len(fault.Ranks), shown)] {
			if r < len(e.globalRanks) && e.globalRanks[r] != r {
				fmt.Fprintf(&text, "; rank %d of this group is global rank %d", r, e.globalRanks[r])
			}
		}
	}
	return text.String()
}

func (g *Group) opError(op string, err error) error {
	return g.describe(g.name, op, 0, err)
}

// describe is opError for one of g's queues, where operations have numbers. A GPU's has a name of its own.
func (g *Group) describe(queue, op string, seq uint64, cause error) error {
	return &OpError{Group: queue, Rank: g.rank, Op: op, Seq: seq, Err: cause, globalRanks: g.globalRanks}
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, format, args...)
}
