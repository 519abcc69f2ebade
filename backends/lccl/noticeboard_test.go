package lccl

import (
	"context"
	"crypto/rand"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/shm"
	"lccl/store"
)

func TestNoticeboardNamesTheLateRank(t *testing.T) {
	const size, late = 12, 1 // which has children
	for _, cameAndStalled := range []bool{false, true} {
		meeting := store.NewMemory()
		board := func(rank int) *noticeboard { return &noticeboard{store: meeting, rank: rank, size: size} }
		for rank := 2; rank < size; rank++ {
			require.NoError(t, board(rank).write(t.Context(), boardKey("topic", "branch", rank), map[int]int{rank: 0}))
		}
		if cameAndStalled {
			require.NoError(t, board(late).write(t.Context(), boardKey("topic", "present", late), true))
		}
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := share(ctx, board(0), "topic", 0)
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
		errs := atOnce(size, func(rank int) error {
			s, err := readSettings(environment(hostOf(rank), nil))
			if err != nil {
				return err
			}
			b, board := newBuilder(&defaultTuning, clique, rank, s), &noticeboard{store: meeting, rank: rank, size: size}
			t.Cleanup(b.discard)
			if rank != frozen {
				return b.findHosts(ctx, board)
			}
			if b.provider, err = shm.NewProvider(b.secret, rank); err == nil {
				_, err = share(ctx, board, "identity", s.identity())
			}
			if err == nil && cameToHandOver {
				err = board.write(ctx, boardKey(handOverTopic, "branch", rank), map[int]string{rank: ""})
			}
			return err
		})
		cancel()
		require.NoError(t, errs[frozen])
		for _, err := range slices.Delete(errs, frozen, frozen+1) {
			var fault *backends.Fault
			require.ErrorAs(t, err, &fault)
			require.Equal(t, []int{frozen}, fault.Ranks, "%v", err)
		}
	}
}
