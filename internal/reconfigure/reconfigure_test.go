package reconfigure

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

const (
	seventh  = "lccl:1:000000007:00000000000000aa"
	restart  = "lccl:1:000000007:00000000000000bb"
	twelfth  = "lccl:1:000000012:0123456789abcdef"
	notAmong = "not among"
)

func TestRanksGoByPosition(t *testing.T) {
	rank, globalRanks, err := Members(seventh, []string{twelfth, seventh})
	require.NoError(t, err)
	assert.Equal(t, 1, rank)
	assert.Equal(t, []int{12, 7}, globalRanks)

	rank, globalRanks, err = Members(restart, []string{seventh, twelfth, restart})
	require.NoError(t, err)
	assert.Equal(t, 2, rank)
	assert.Nil(t, globalRanks)
}

func TestNewHandlesDifferAndSortByRank(t *testing.T) {
	var handles []string
	for _, globalRank := range []int{9, 10, 10} {
		handle, err := NewHandle(globalRank)
		require.NoError(t, err)
		handles = append(handles, handle)
	}
	assert.Less(t, handles[0], handles[1])
	assert.NotEqual(t, handles[1], handles[2])
	_, globalRanks, err := Members(handles[0], handles[:2])
	require.NoError(t, err)
	assert.Equal(t, []int{9, 10}, globalRanks)

	for _, globalRank := range []int{-1, 1e9} {
		_, err := NewHandle(globalRank)
		assert.ErrorIs(t, err, backends.ErrInvalid)
	}
}

func TestBadHandlesAreRefused(t *testing.T) {
	for _, c := range []struct {
		words   string
		handles []string
	}{
		{notAmong, nil},
		{notAmong, []string{twelfth}},
		{"twice", []string{seventh, twelfth, seventh}},
		{"not a handle", []string{seventh, twelfth + "\n"}},
		{"not a handle", []string{seventh, strings.Replace(twelfth, ":1:", ":2:", 1)}},
		{`"\xff` + strings.Repeat("é", 79) + `" is not`, []string{seventh, "\xff" + strings.Repeat("é", 500)}},
	} {
		_, _, err := Members(seventh, c.handles)
		assert.ErrorIs(t, err, backends.ErrInvalid)
		assert.ErrorContains(t, err, c.words)
	}
}

func FuzzMembers(f *testing.F) {
	f.Add(seventh)
	f.Add("gloo:0:1:0:")
	f.Fuzz(func(t *testing.T, handle string) {
		if _, globalRanks, err := Members(handle, []string{handle}); err == nil {
			assert.Len(t, handle, len(seventh))
			assert.True(t, strings.HasPrefix(handle, fmt.Sprintf("lccl:1:%09d:", globalRanks[0])))
		}
	})
}
