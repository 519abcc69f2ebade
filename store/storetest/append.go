package storetest

import (
	"errors"
	"strings"

	"github.com/stretchr/testify/require"

	"lccl/store"
)

// startAppending gives key an empty value, or skips the test if the store is not a [store.Appender].
func (s *suite) startAppending(key string) {
	err := store.Append(s.ctx, s.a, key, nil)
	if errors.Is(err, errors.ErrUnsupported) {
		s.t.Skip(err)
	}
	require.NoError(s.t, err)
}

func (s *suite) append() {
	s.startAppending("empty")
	s.requireValue("empty", "")

	woken := s.start(func() error { return s.b.Wait(s.ctx, "key") })
	for _, part := range []string{"x", "x", "", "xx", "\x00\xff"} {
		require.NoError(s.t, store.Append(s.ctx, s.a, "key", []byte(part)))
	}
	require.NoError(s.t, <-woken)
	s.requireValue("key", "xxxx\x00\xff")

	require.Error(s.t, store.Append(s.ctx, s.a, "key", make([]byte, s.maxValueSize-5)))
	s.requireValue("key", "xxxx\x00\xff")
}

// appendRace appends equal values, which a loop of CompareAndSet would lose.
func (s *suite) appendRace() {
	s.startAppending("key")
	s.race(func(_ int, client store.Store) error {
		for range rounds {
			if err := store.Append(s.ctx, client, "key", []byte("ab")); err != nil {
				return err
			}
		}
		return nil
	})
	s.requireValue("key", strings.Repeat("ab", racers*rounds))
}
