package gpu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
)

// A Host is a communicator of lccl's own engine for host memory.
type Host interface {
	backends.Communicator

	// Subgroup returns a new Host of members, in that order, which are the only ranks
	// to call it. It may be called at any time. Name tells it from their other subgroups.
	Subgroup(ctx context.Context, name string, members []int) (backends.Communicator, error)
	// Compare starts a collective that moves no data, and fails as op would if the ranks disagreed on it.
	Compare(op *backends.Op) (backends.Execution, error)
	// HasLeft reports whether rank is on this host, and has left in good order.
	HasLeft(rank int) bool
	// Whereabouts returns a number for rank's host, and its process.
	Whereabouts(rank int) (host int, process backends.Incarnation)
	// Probe is a cheap Err, which may be 0.1 s late to see a death. It is not called during or after Close.
	Probe() error
	// Heard is Probe, but does not look for deaths.
	Heard() error
}

// Subgroup is [Host.Subgroup]. Nil members are all of host's ranks.
func Subgroup(ctx context.Context, host Host, name string, members []int) (Host, error) {
	if members == nil {
		members = everyone(host)
	}
	sub, err := host.Subgroup(ctx, name, members)
	if err != nil {
		return nil, err
	}
	return sub.(Host), nil
}

func everyone(host Host) []int {
	members := make([]int, host.Size())
	for r := range members {
		members[r] = r
	}
	return members
}

// Share returns every rank's value. As JSON, each has at most 1 KiB.
func Share[T any](ctx context.Context, host Host, mine T) ([]T, error) {
	const room = 1024
	encoded, err := json.Marshal(mine)
	if err != nil || len(encoded) > room {
		return nil, fmt.Errorf("cannot share %.100q: %w", encoded, errors.Join(err, backends.ErrInvalid))
	}
	padded, all := slices.Repeat([]byte(" "), room), make([]byte, room*host.Size())
	copy(padded, encoded)
	op := backends.Op{Kind: backends.AllGather, DType: backends.Uint8, In: backends.Slice(padded), Out: backends.Slice(all)}
	if err := connecting.Run(ctx, host, &op); err != nil {
		return nil, err
	}
	values := make([]T, host.Size())
	for r := range values {
		if json.Unmarshal(all[r*room:][:room], &values[r]) != nil {
			return nil, backends.Faultf(backends.ErrMismatch, []int{r}, "what rank %d shared while connecting is unreadable", r)
		}
	}
	return values, nil
}

// FirstObjection returns the lowest rank whose objection is not nil, and its words; or -1.
func FirstObjection(ctx context.Context, host Host, mine error) (rank int, objection string, err error) {
	if mine != nil {
		objection = fmt.Sprintf("%.150s", mine) // JSON may take six bytes for each
	}
	all, err := Share(ctx, host, objection)
	if rank = slices.IndexFunc(all, func(text string) bool { return text != "" }); rank < 0 {
		return -1, "", err
	}
	return rank, all[rank], nil
}

// abandon waits for the end of an execution, which may be nil, whose host has failed.
func abandon(e backends.Execution) {
	for done := e == nil; !done; {
		done, _ = e.Advance(time.Millisecond)
	}
}
