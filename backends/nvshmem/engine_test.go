package nvshmem_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/gpusim"
)

// many int64s make more launches than the driver's queue holds.
const many = 1 << 17

func TestALongCollectiveDoesNotFillTheDriversQueue(t *testing.T) {
	gpusim.Need(t)
	job{size: 2}.run(t, func(r *rank) {
		g := r.connected("all")
		op, want := g.sum(2 * many)
		release, before := r.Hold(r.stream), gpusim.Calls("cuLaunchKernel")
		e, err := g.start(op)
		require.NoError(t, err)
		launched, err := e.Launch(50 * time.Millisecond)
		require.NoError(t, err)
		require.False(t, launched)
		require.Less(t, gpusim.Calls("cuLaunchKernel")-before, 600)

		release()
		require.NoError(t, finish(e))
		require.Greater(t, gpusim.Calls("cuLaunchKernel")-before, 1200)
		require.Equal(t, want, r.values(op.Out))
	})
}

func TestTheLongestTimeoutDoesNotOverflow(t *testing.T) {
	job{size: 2}.run(t, func(r *rank) {
		g := r.connected("all")
		op, want := g.sum(100)
		op.Launch = &backends.Launch{Stream: backends.Stream(r.stream), Timeout: math.MaxInt64}
		g.do(op)
		require.Equal(t, want, r.values(op.Out))
	})
}

func send(to int, b backends.Buffer) backends.Op {
	return backends.Op{Kind: backends.Send, DType: b.DType(), Peer: to, In: b}
}

func recv(from int, b backends.Buffer) backends.Op {
	return backends.Op{Kind: backends.Recv, DType: b.DType(), Peer: from, Out: b}
}

// Rank 0 has one batch, which can end only in the order that the others' batches impose.
func TestABatchsMessagesDoNotWaitForEachOther(t *testing.T) {
	gpusim.Need(t) // a real GPU may put two streams in one queue
	job{size: 3}.run(t, func(r *rank) {
		g := r.connected("all")
		mine, first, second := r.tensor(ramp(many, r.me, 3)), r.tensor(make([]int64, many)), r.tensor(make([]int64, many))
		batch := func(messages ...backends.Op) backends.Op {
			return backends.Op{Kind: backends.Batch, Launch: &backends.Launch{Stream: backends.Stream(r.stream), Messages: messages}}
		}
		switch r.me {
		case 0:
			g.do(batch(recv(1, first), recv(2, second), send(2, mine)))
			require.Equal(t, ramp(many, 1, 3), r.values(first))
			require.Equal(t, ramp(many, 2, 3), r.values(second))
		case 1:
			g.do(batch(recv(2, first)), batch(send(0, mine)))
			require.Equal(t, ramp(many, 2, 3), r.values(first))
		case 2:
			g.do(batch(recv(0, first)), batch(send(0, mine)), batch(send(1, mine)))
			require.Equal(t, ramp(many, 0, 3), r.values(first))
		}
	})
}

func TestASmallSendWaitsForNoReceive(t *testing.T) {
	job{size: 3}.run(t, func(r *rank) {
		g := r.connected("all")
		got := r.tensor(make([]int64, 100))
		sum, want := g.sum(100)
		g.do(send((r.me+1)%3, r.tensor(ramp(100, r.me, 7))), sum, recv((r.me+2)%3, got))
		require.Equal(t, ramp(100, (r.me+2)%3, 7), r.values(got))
		require.Equal(t, want, r.values(sum.Out))
	})
}
