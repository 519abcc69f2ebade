package backends

import (
	"errors"
	"fmt"
)

// The classes of failure, for [errors.Is].
var (
	// ErrInvalid is a bad argument. Nothing was sent, and the group stays usable.
	ErrInvalid = errors.New("invalid argument")
	// ErrUnsupported is a valid request that this backend or placement cannot serve.
	ErrUnsupported = errors.ErrUnsupported
	// ErrMismatch means that ranks disagree about an operation.
	ErrMismatch = errors.New("mismatch")
	// ErrTimeout means that some rank did not arrive in time.
	ErrTimeout = errors.New("timed out")
	// ErrPeerLost means that a rank died, or left while it was still needed.
	ErrPeerLost = errors.New("peer lost")
	// ErrDied is the ErrPeerLost of a rank whose whole process has ended.
	ErrDied = fmt.Errorf("%w", ErrPeerLost)
	// ErrUnreachable is the ErrPeerLost of a rank that the network does not reach. It may be alive.
	ErrUnreachable = fmt.Errorf("%w", ErrPeerLost)
	// ErrAborted means that some rank called Abort.
	ErrAborted = errors.New("aborted")
	// ErrClosed means that this rank has left the group.
	ErrClosed = errors.New("closed")
	// ErrSystem means that the operating system refused a resource.
	ErrSystem = errors.New("system error")
)

// A Fault is a failure that can be attributed to particular ranks.
type Fault struct {
	// Class is one of this package's Err values.
	Class error
	// Ranks are those at fault, ascending. It is empty if none is.
	Ranks  []int
	Detail string
}

// Faultf returns a Fault whose Detail is formatted as by [fmt.Sprintf].
func Faultf(class error, ranks []int, format string, args ...any) *Fault {
	return &Fault{Class: class, Ranks: ranks, Detail: fmt.Sprintf(format, args...)}
}

func (f *Fault) Error() string { return f.Class.Error() + ": " + f.Detail }

// Unwrap returns the Class.
func (f *Fault) Unwrap() error { return f.Class }

func invalidf(format string, args ...any) error { return Faultf(ErrInvalid, nil, format, args...) }
