package clique

import (
	"bytes"
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// A spy is a way into a real store that may change each value on its way in.
type spy struct {
	store.Store
	change func(key string, value []byte) []byte
}

func (s spy) Set(ctx context.Context, key string, value []byte) error {
	return s.Store.Set(ctx, key, s.change(key, value))
}

func (s spy) CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, bool, error) {
	return s.Store.CompareAndSet(ctx, key, expected, s.change(key, desired))
}

func TestTheIDIsNeverInTheStore(t *testing.T) {
	const size = 12
	var mutex sync.Mutex
	var written []byte
	s := spy{store.NewMemory(), func(key string, value []byte) []byte {
		mutex.Lock()
		defer mutex.Unlock()
		written = append(append(written, key...), value...)
		return value
	}}
	rosters := all(t, size, func(rank int) (roster, error) { return attend(within(t, hang), s, 100, rank, size) })
	requireAgreed(t, rosters, 100)
	require.Contains(t, string(written), "verdict")
	for id := rosters[0].id; len(id) >= 8; id = id[1:] {
		assert.False(t, bytes.Contains(written, id[:8]))
	}
}

func TestAnAlteredIDIsRefused(t *testing.T) {
	flip := func(fromEnd int) func([]byte) []byte {
		return func(value []byte) []byte {
			value[len(value)-fromEnd] ^= 1
			return value
		}
	}
	for name, alter := range map[string]func([]byte) []byte{
		"in the id":  flip(20),
		"in the key": flip(80),
		"cut short":  func(value []byte) []byte { return value[:headerBytes+2*seatBytes+1] },
	} {
		t.Run(name, func(t *testing.T) {
			s := spy{store.NewMemory(), func(key string, value []byte) []byte {
				if strings.HasSuffix(key, "verdict") {
					return alter(value)
				}
				return value
			}}
			errs := all(t, 2, func(rank int) (error, error) { return errorOf(attend(within(t, hang), s, 100, rank, 2)), nil })
			require.ErrorIs(t, errs[1], backends.ErrMismatch)
			require.ErrorContains(t, errs[1], "unreadable")
		})
	}
}

func TestAnUnusablePublicKeyNamesItsRank(t *testing.T) {
	_, err := seal([]byte("id"), make([]seat, 2)) // all zeros is a point of small order
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, []int{1}, fault.Ranks)
}
