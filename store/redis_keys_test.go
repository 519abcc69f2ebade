package store

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRedisKeysOfVersion1(t *testing.T) {
	address, _ := startRedis(t)
	admin, ctx := inspect(t, address), within(t, patience)
	// Read from a server that lccl 0.1 had written to. It gave every key a week. Never change this sample.
	for key, value := range map[string]string{
		"lccl:1::key:text":                "h\xc3\xa9llo\x00\xff",
		"lccl:1::key:empty":               "",
		"lccl:1::key:counter":             "41",
		"lccl:1::key:a b/ü:*":             "swapped",
		"lccl:1:job+17%3A%C3%BC:key:text": "named",
	} {
		require.NoError(t, admin.Do(ctx, "XADD", key, "1798602856567-1", "value", value).Err())
		require.NoError(t, admin.Do(ctx, "EXPIRE", key, 604800).Err())
	}

	s := mustOpenWith(t, "redis://"+address, "SLURM_JOB_ID=17")
	requireValue(t, s, "text", "héllo\x00\xff")
	requireValue(t, s, "empty", "")
	requireValue(t, s, "a b/ü:*", "swapped")
	requireValue(t, mustOpen(t, "redis://"+address+"?namespace=job%2017:%C3%BC", 0), "text", "named")
	sum, err := s.Add(ctx, "counter", 1)
	require.NoError(t, err)
	assert.EqualValues(t, 42, sum)
	assert.EqualValues(t, -1, admin.TTL(ctx, "lccl:1::key:counter").Val(), "a write removes the old expiry")
}

func TestRedisKeysAreNamespaced(t *testing.T) {
	address, _ := startRedis(t)
	mustSet(t, mustOpen(t, "redis://"+address+"?namespace=a", 0), "key:x", "text")
	keys := inspect(t, address).Keys(t.Context(), "*").Val()
	assert.Len(t, keys, 2, "the key and a receipt")
	for _, key := range keys {
		assert.True(t, strings.HasPrefix(key, "lccl:1:a:"), key)
	}
	requireAbsent(t, mustOpen(t, "redis://"+address+"?namespace=a:key", 0), "x")
	requireAbsent(t, mustOpen(t, "redis://"+address+"/1?namespace=a", 0), "key:x")
}

// writeEveryWay leaves four keys, each with the value "1".
func writeEveryWay(t *testing.T, s Store) (keys []string) {
	ctx := within(t, patience)
	mustSet(t, s, "set", "1")
	require.NoError(t, Append(ctx, s, "appended", []byte("1")))
	_, err := s.Add(ctx, "added", 1)
	require.NoError(t, err)
	_, _, err = s.CompareAndSet(ctx, "swapped", nil, []byte("1"))
	require.NoError(t, err)
	return []string{"set", "appended", "added", "swapped"}
}

func TestRedisKeysOfAUserSurviveEviction(t *testing.T) {
	address, _ := startRedis(t, "--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru")
	admin, ctx := inspect(t, address), within(t, patience)
	s := mustOpen(t, "redis://"+address, 0)
	keys := writeEveryWay(t, s)
	require.NoError(t, admin.Set(ctx, "evictable", "", time.Hour).Err())
	var others []string
	for full := false; !full; {
		others = append(others, "other "+strconv.Itoa(len(others)))
		full = admin.Do(ctx, "SETRANGE", others[len(others)-1], 100_000, "x").Err() != nil
	}
	require.NoError(t, admin.Del(ctx, others...).Err())
	require.Zero(t, admin.Exists(ctx, "evictable").Val())

	for _, key := range keys {
		sum, err := s.Add(ctx, key, 1)
		require.NoError(t, err)
		assert.EqualValues(t, 2, sum, key)
	}
}

func TestRedisKeysOfMeetingsExpireAndOthersIfAsked(t *testing.T) {
	address, _ := startRedis(t)
	admin, ctx := inspect(t, address), within(t, patience)
	const week = 7 * 24 * time.Hour
	for _, c := range []struct {
		options  string
		meeting  bool
		lifetime time.Duration
	}{{"", true, week}, {"?namespace=a", true, week}, {"?expire=1h", true, time.Hour}, {"?expire=1h", false, time.Hour}} {
		require.NoError(t, admin.FlushAll(ctx).Err())
		var s Store = mustOpen(t, "redis://"+address+c.options, 0)
		if c.meeting {
			s = ForMeeting("group/", s)
		}
		writeEveryWay(t, s)
		keys := admin.Keys(ctx, "*").Val()
		assert.Len(t, keys, 5, "four keys and a receipt")
		for _, key := range keys {
			want := c.lifetime
			if strings.Contains(key, ":receipt:") {
				want = 10 * time.Minute
			}
			assert.InDelta(t, want, admin.TTL(ctx, key).Val(), float64(patience), "%v: %s", c, key)
		}
	}
}
