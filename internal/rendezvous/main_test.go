package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
)

const (
	// hang is how long anything may take before it counts as never ending.
	hang = 30 * time.Second
	// brief is a deadline that is meant to pass, but not before the ranks that do come have met.
	brief = 300 * time.Millisecond
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// together runs f(0) to f(n-1) at once.
func together[T any](n int, f func(i int) (T, error)) ([]T, []error) {
	results, errs := make([]T, n), make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { results[i], errs[i] = f(i) })
	}
	wg.Wait()
	return results, errs
}

func all[T any](t *testing.T, n int, f func(i int) (T, error)) []T {
	t.Helper()
	results, errs := together(n, f)
	require.NoError(t, errors.Join(errs...))
	return results
}

// inBackground starts f, and returns a function that waits for its result.
func inBackground[T any](f func() (T, error)) func() (T, error) {
	wait := sync.OnceValues(f)
	go wait() //nolint:errcheck // the caller collects it
	return wait
}

func errorOf[T any](_ T, err error) error { return err }

func requireFault(t *testing.T, err, class error, ranks ...int) {
	t.Helper()
	require.ErrorIs(t, err, class)
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, ranks, fault.Ranks, "%v", err)
	for _, rank := range ranks {
		require.Regexp(t, fmt.Sprintf(`rank %d\b`, rank), err.Error())
	}
}
