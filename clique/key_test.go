package clique

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

func mustKey(t *testing.T, tag string, members ...Member) Key {
	key, err := NewKey(tag, members...)
	require.NoError(t, err)
	return key
}

func TestKey(t *testing.T) {
	members := []Member{{4, 1 << 63}, {0, 9}, {1 << 40, 9}}
	key := mustKey(t, "dp", members...)
	assert.Equal(t, members, key.Members())
	assert.Equal(t, "dp", key.tag)
	assert.Equal(t, `"dp"[4 0 1099511627776]`, key.String())
	assert.True(t, key == mustKey(t, "dp", members...))

	members = nil
	for id := range 11 {
		members = append(members, Member{id, 1})
	}
	assert.Equal(t, `""[0 1 2 3 4 5 6 7 and 3 more]`, mustKey(t, "", members...).String())
}

func TestKeyOrder(t *testing.T) {
	ascending := []Key{
		mustKey(t, "z", Member{7, 1}, Member{8, 1}, Member{9, 1}),
		mustKey(t, "a", Member{0, 1}, Member{2, 1}),
		mustKey(t, "b", Member{0, 1}, Member{2, 1}),
		mustKey(t, "a", Member{0, 1}, Member{2, 2}),
		mustKey(t, "a", Member{0, 1}, Member{256, 1}),
		mustKey(t, "a", Member{2, 1}, Member{0, 1}),
		mustKey(t, "", Member{0, 1}),
	}
	for i, a := range ascending {
		for j, b := range ascending {
			assert.Equal(t, cmp.Compare(i, j), a.Compare(b), "%v and %v", a, b)
		}
	}
}

func TestBadKeys(t *testing.T) {
	for words, members := range map[string][]Member{
		"at least one":              nil,
		"negative id -1":            {{-1, 1}},
		"rank 1 has no incarnation": {{0, 1}, {1, 0}},
		"member 3 is listed twice":  {{3, 1}, {3, 2}},
	} {
		_, err := NewKey("", members...)
		assert.ErrorIs(t, err, backends.ErrInvalid)
		assert.ErrorContains(t, err, words)
	}
}
