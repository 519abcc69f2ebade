package rendezvous

import (
	"context"
	"errors"
	"time"

	"lccl/store"
)

// Exist is the store's Check, or a short Wait if it has none.
func Exist(ctx context.Context, s store.Store, keys ...string) (bool, error) {
	all, err := s.Check(ctx, keys...)
	if !errors.Is(err, errors.ErrUnsupported) {
		return all, err
	}
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	if err = s.Wait(brief, keys...); err != nil && expired(brief) {
		return false, ctx.Err()
	}
	return err == nil, err
}

// expired reports whether ctx's deadline has passed, which a socket may notice before ctx does.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && !time.Now().Before(deadline)
}

// Missing finds, by halving, the ranks in [from, to) whose keys have no value.
func Missing(ctx context.Context, s store.Store, keyOf func(rank int) string, from, to int) ([]int, error) {
	keys := make([]string, to-from)
	for i := range keys {
		keys[i] = keyOf(from + i)
	}
	if all, err := Exist(ctx, s, keys...); err != nil || all {
		return nil, err
	}
	if len(keys) == 1 {
		return []int{from}, nil
	}
	low, err := Missing(ctx, s, keyOf, from, (from+to)/2)
	if err != nil {
		return nil, err
	}
	high, err := Missing(ctx, s, keyOf, (from+to)/2, to)
	return append(low, high...), err
}
