package bootstrap

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/settings"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/tuning"
	"lccl/store"
)

func TestTheExchangeNamesTheLateRank(t *testing.T) {
	const size, late = 12, 1 // which has children
	for _, cameAndStalled := range []bool{false, true} {
		meeting := store.NewMemory()
		shared := func(rank int) *exchange { return &exchange{store: meeting, rank: rank, size: size} }
		for rank := 2; rank < size; rank++ {
			require.NoError(t, shared(rank).write(t.Context(), keyOf("topic", "branch", rank), map[int]signed{rank: shared(rank).sign("topic", 0)}))
		}
		if cameAndStalled {
			require.NoError(t, shared(late).write(t.Context(), keyOf("topic", "present", late), true))
		}
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := share(ctx, shared(0), "topic", 0)
		cancel()
		var fault *backends.Fault
		require.ErrorAs(t, err, &fault)
		require.ErrorIs(t, err, backends.ErrTimeout)
		require.Equal(t, []int{late}, fault.Ranks)
	}
}

func TestRanksThatWaitForTheirHostsMemoryAreNotBlamed(t *testing.T) {
	const size, frozen = 4, 1
	hostOf := func(rank int) int { return min(rank, 1) }
	for _, cameToHandOver := range []bool{false, true} {
		meeting := store.NewMemory()
		clique := backends.Clique{ID: []byte(rand.Text()), Incarnations: make([]backends.Incarnation, size)}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		start := func(rank int) error {
			s, err := settings.Read(func(name string) string { return map[string]string{"LCCL_HOST_ID": fmt.Sprint(hostOf(rank))}[name] })
			if err != nil {
				return err
			}
			b, shared := New(&tuning.Default, clique, rank, s), &exchange{store: meeting, rank: rank, size: size}
			t.Cleanup(b.Discard)
			if rank != frozen {
				return b.findHosts(ctx, shared)
			}
			if b.provider, err = shm.NewProvider(b.secret, rank); err == nil {
				_, err = share(ctx, shared, "identity", identityOf(s))
			}
			if err == nil && cameToHandOver {
				err = shared.write(ctx, keyOf(handOverTopic, "branch", rank), map[int]signed{rank: shared.sign(handOverTopic, "")})
			}
			return err
		}
		errs := make([]error, size)
		var running sync.WaitGroup
		for rank := range errs {
			running.Go(func() { errs[rank] = start(rank) })
		}
		running.Wait()
		cancel()
		require.NoError(t, errs[frozen])
		for _, err := range slices.Delete(errs, frozen, frozen+1) {
			var fault *backends.Fault
			require.ErrorAs(t, err, &fault)
			require.Equal(t, []int{frozen}, fault.Ranks, "%v", err)
		}
	}
}

func TestTheExchangeRefusesWhatItsRankDidNotSign(t *testing.T) {
	secret := auth.NewSecret([]byte("id"), "passphrase")
	signer := func(s auth.Secret, rank int) *exchange { return &exchange{secret: s, rank: rank} }
	genuine := signer(secret, 1).sign("address", "192.0.2.1:1")
	for name, forged := range map[string]signed{
		"changed":                {auth.Version, []byte(`"192.0.2.9:1"`), genuine.MAC},
		"unsigned":               {auth.Version, genuine.Value, nil},
		"without the passphrase": signer(auth.NewSecret([]byte("id"), ""), 1).sign("address", "192.0.2.9:1"),
		"another rank's":         signer(secret, 0).sign("address", "192.0.2.9:1"),
		"another topic's":        signer(secret, 1).sign("identity", "192.0.2.9:1"),
	} {
		t.Run(name, func(t *testing.T) {
			shared := &exchange{store: store.NewMemory(), secret: secret, size: 2}
			read := func(theirs signed) ([]string, error) {
				require.NoError(t, shared.write(t.Context(), keyOf("address", "branch", 1), map[int]signed{1: theirs}))
				return share(t.Context(), shared, "address", "<own>")
			}
			values, err := read(genuine)
			require.NoError(t, err)
			require.Equal(t, []string{"<own>", "192.0.2.1:1"}, values)

			_, err = read(forged)
			var fault *backends.Fault
			require.ErrorAs(t, err, &fault)
			require.Equal(t, []int{1}, fault.Ranks)
			require.ErrorContains(t, err, "not signed")
		})
	}
}
