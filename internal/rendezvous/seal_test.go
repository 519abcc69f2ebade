package rendezvous

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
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
	require.Contains(t, string(written), "result")
	for id := rosters[0].id; len(id) >= 8; id = id[1:] {
		for _, form := range []string{string(id[:8]), hex.EncodeToString(id[:8]), base64.StdEncoding.EncodeToString(id[:6])} {
			assert.NotContains(t, string(written), form)
		}
	}
}

func TestWhatIsAlteredInTheStoreIsRefused(t *testing.T) {
	setValue := func(m *message) {
		e := m.Entries[0]
		e.Value = []byte(`"forged"`)
		m.Entries[0] = e
	}
	for name, tc := range map[string]struct {
		key, want string
		alter     func(*message)
	}{
		"the id":          {"result/0", "unreadable", func(m *message) { m.SealedID[len(m.SealedID)-20] ^= 1 }},
		"the id's key":    {"result/0", "unreadable", func(m *message) { m.SealedID[40] ^= 1 }},
		"the id's length": {"result/0", "unreadable", func(m *message) { m.SealedID = m.SealedID[:1] }},
		"a reply":         {"result/1", "rank 0 is not signed", setValue},
		"whose reply":     {"result/1", "rank 0 is not signed", func(m *message) { m.Entries[0] = m.Entries[1] }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := spy{store.NewMemory(), func(key string, value []byte) []byte {
				if m, err := decode(value); err == nil && strings.HasSuffix(key, tc.key) {
					tc.alter(&m)
					return m.encode()
				}
				return value
			}}
			ctx, cancel := context.WithCancel(within(t, hang))
			leader := inBackground(func() (roster, error) { return attend(ctx, s, 100, 0, 2) })
			assert.ErrorContains(t, errorOf(attend(ctx, s, 100, 1, 2)), tc.want)
			cancel()
			assert.Error(t, errorOf(leader()))
		})
	}
}

func TestAnAlteredHelloIsRefused(t *testing.T) {
	s := spy{store.NewMemory(), func(_ string, value []byte) []byte {
		return bytes.ReplaceAll(value, []byte("genuine"), []byte("changed"))
	}}
	_, errs := together(2, func(rank int) (any, error) {
		_, _, err := Meet(within(t, hang), s, caller(100, rank, 2), Exchange[string, any]{Hello: func() string { return "genuine" }})
		return nil, err
	})
	for _, err := range errs {
		assert.ErrorContains(t, err, "altered")
	}
}

func TestAnUnusablePublicKeyNamesItsRank(t *testing.T) {
	_, err := seal([]byte("id"), message{Size: 2, Entries: map[int]entry{1: {PublicKey: make([]byte, publicKeyBytes)}}}) // all zeros is no point of the curve
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, []int{1}, fault.Ranks)
}
