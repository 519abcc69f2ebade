package processgroup

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/queue"
)

func TestAPausedOperationWritesNothing(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		for _, n := range []int{1, large} {
			w := newWorld(2)
			sum, queued, message, later := filled(n, 1), filled(n, 1), filled(n, 1), filled(n, 1)
			works := []*Work{
				start(t, w[0], AllReduce(Slice(sum), Sum)), start(t, w[0], Broadcast(Slice(queued), 1)),
				start(t, w[0], Recv(Slice(message), 1, 0)),
			}
			var resumes []func()
			for _, work := range works {
				resumes = append(resumes, (*queue.Task)(work).Pause())
				require.NotNil(t, resumes[len(resumes)-1])
			}
			// This receive moves all messages, and must not take the one that is for the paused receive.
			works = append(works, start(t, w[0], Recv(Slice(later), 1, 0)),
				start(t, w[1], AllReduce(Slice(filled(n, 2)), Sum)), start(t, w[1], Broadcast(Slice(filled(n, 4)), 1)),
				start(t, w[1], Send(Slice(filled(n, 5)), 0, 0)), start(t, w[1], Send(Slice(filled(n, 6)), 0, 0)))
			time.Sleep(brief)
			assert.True(t, slices.Equal(slices.Concat(sum, queued, message), filled(3*n, 1)))

			for _, resume := range resumes {
				resume()
			}
			for _, work := range works {
				require.NoError(t, work.Synchronize())
			}
			assert.True(t, slices.Equal(slices.Concat(sum, queued, message, later),
				slices.Concat(filled(n, 3), filled(n, 4), filled(n, 5), filled(n, 6))))
		}
	})
}

func TestAPauseIsNeverGrantedHalfWay(t *testing.T) {
	overBoth(t, func(t *testing.T, newWorld func(int) world) {
		const n = 1 << 20
		w := newWorld(2)
		data, theirs := filled(n, 1), AllReduce(Slice(filled(n, 2)), Sum).op
		mine := start(t, w[0], AllReduce(Slice(data), Sum))
		theirs.Seq, theirs.DType = 1, backends.Int64
		slow, err := w[1].comm.Start(&theirs)
		require.NoError(t, err)
		refused := false
		for step, done := 0, false; !done; step++ {
			if done, err = slow.Advance(0); refused && step%16 != 0 {
				continue // each look takes a while
			}
			require.NoError(t, err)
			if resume := (*queue.Task)(mine).Pause(); resume != nil {
				assert.Equal(t, slices.Min(data), slices.Max(data))
				resume()
			} else {
				refused = true
			}
		}
		require.NoError(t, mine.Synchronize())
		assert.True(t, refused)
	})
}
