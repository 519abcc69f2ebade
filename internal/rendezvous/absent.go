package rendezvous

import (
	"context"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/ranks"
)

// grace bounds the search for absent ranks, which outlasts the caller's context.
const grace = 2 * time.Second

// timeout returns the error for a meeting whose deadline has passed.
func (a *attempt) timeout(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	absent, err := a.absent(ctx)
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", backends.Faultf(backends.ErrTimeout, nil, "the store cannot say who did not come"), err)
	case len(absent) == 0:
		return backends.Faultf(backends.ErrTimeout, nil, "all ranks came, but too late")
	case a.doubt != "":
		return backends.Faultf(backends.ErrTimeout, absent, "%s did not come (unless it is an earlier job's: %s)", ranks.List(absent), a.doubt)
	}
	return backends.Faultf(backends.ErrTimeout, absent, "%s did not come", ranks.List(absent))
}

// absent returns the ranks that have not come or, if all have, those that have stopped since.
func (a *attempt) absent(ctx context.Context) (absent []int, err error) {
	isSelf := func(rank int) bool { return rank == a.rank }
	absent, err = Missing(ctx, a.store, a.seatKey, 0, a.size)
	if absent = slices.DeleteFunc(absent, isSelf); err != nil || len(absent) > 0 {
		return absent, err
	}
	// No rank reports without rank 0's size, and only rank 0 can settle a conflict.
	if m, err := a.peek(ctx, a.sizeKey()); err != nil || m.Size != a.size {
		return slices.DeleteFunc([]int{0}, isSelf), err
	}
	silent, err := Missing(ctx, a.store, a.reportKey, 0, a.size)
	isSilent := func(rank int) bool { _, found := slices.BinarySearch(silent, rank); return found }
	for _, rank := range silent {
		if slices.ContainsFunc(a.children(rank), isSilent) {
			continue
		}
		excuse, _ := a.peek(ctx, a.key("excuse", rank)) // without one, the rank itself is named
		for awaited := range excuse.Entries {
			rank = awaited
		}
		absent = append(absent, rank)
	}
	slices.Sort(absent)
	return slices.DeleteFunc(slices.Compact(absent), isSelf), err
}

// excuse is a [Waiting]. It writes to the store only once a timeout has become likely.
func (a *attempt) excuse(ctx context.Context, awaited int) (done func()) {
	delay := 5 * time.Second
	if deadline, ok := ctx.Deadline(); ok {
		delay = min(delay, time.Until(deadline)/2)
	}
	written := make(chan struct{})
	timer := time.AfterFunc(delay, func() {
		defer close(written)
		m := message{Size: a.size, Entries: map[int]entry{awaited: {}}}
		_ = a.store.Set(ctx, a.key("excuse", a.rank), m.encode()) // the next write will fail too
	})
	return func() {
		if !timer.Stop() {
			<-written
		}
	}
}
