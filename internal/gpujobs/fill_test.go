//go:build cgo

package gpujobs

import (
	"bytes"
	"testing"

	"lccl/backends"
	pg "lccl/processgroup"
)

// save puts a copy of b on the stream, as a thread that hears of no failure would. It returns what reads that copy.
func (r *rank) save(b backends.Buffer) (read func() []byte) {
	saved := r.gpu.Upload(make([]byte, b.Size()))
	r.gpu.Must(func() error { return r.stream.Copy(saved, r.view(b).pointer, b.Size()) })
	return func() []byte {
		r.True(r.finishes(r.stream, hang))
		return r.gpu.Read(saved, b.Size())
	}
}

// allOnes is a NaN in each of a few float32s.
var allOnes = bytes.Repeat([]byte{0xFF}, 4*few)

// The first operation is running when the group fails, and the others are queued behind it.
func TestWhatFollowsAFailedOperationReadsNaNs(t *testing.T) {
	onEveryRoute(t, job{}, func(r *rank) {
		sum, shard, weights := r.blank(few), r.blank(few), r.blank(few)
		parts := []pg.Buffer{r.blank(few).Buffer, r.blank(few).Buffer, r.blank(few).Buffer}
		fnuz, err := backends.DeviceMemory(uintptr(r.gpu.Upload([]byte{1, 2, 3})), 3, backends.Float8E4M3FNUZ)
		r.NoError(err)
		requests := []pg.Request{
			pg.AllReduce(sum.Buffer, pg.Sum), pg.AllGather(pg.List(parts...), shard.Buffer), pg.Broadcast(weights.Buffer, 0), pg.Broadcast(fnuz, culprit),
		}
		r.sum(r.group)
		for _, request := range requests { // NCCL's first launch of each waits for all ranks
			r.NoError(r.do(r.group, request))
		}
		if r.meet(); r.me == culprit {
			r.meet()
			r.group.Abort("enough")
			return
		}
		var last *pg.Work
		for _, request := range requests {
			last = r.start(r.group, request)
		}
		savedSum, savedPart, savedWeights, savedFNUZ := r.save(sum.Buffer), r.save(parts[2]), r.save(weights.Buffer), r.save(fnuz)
		r.meet()
		r.ErrorIs(last.Wait(hang), backends.ErrAborted)
		r.Equal(allOnes, savedSum())
		r.Equal(allOnes, savedPart())
		r.Equal([]byte{0x80, 0x80, 0x80}, savedFNUZ())
		r.Equal([][]byte{0: bytesOf(blank(few)), 2: allOnes}[r.me], savedWeights(), "a root's tensor is no output")
		r.Equal(blank(few), shard.read())
	})
}

func TestAMismatchLeavesNaNs(t *testing.T) {
	job{}.with(t, []string{"lccl", "nccl", "nvshmem"}, func(r *rank) {
		r.sum(r.group)
		x, release := r.blank(few), r.gpu.Hold(r.stream)
		work := r.start(r.group, pg.AllReduce(x.Buffer, []pg.ReduceOp{pg.Sum, pg.Max, pg.Sum}[r.me]))
		r.meet()
		release()
		r.ErrorIs(work.Wait(hang), backends.ErrMismatch)
		r.Equal(allOnes, r.save(x.Buffer)())
	})
}

func TestAFailedReplayLeavesNaNs(t *testing.T) {
	job{}.with(t, capturingBackends, func(r *rank) {
		r.sum(r.group)
		x := r.blank(few)
		g := r.capture(pg.AllReduce(x.Buffer, pg.Sum))
		if r.meet(); r.me == culprit {
			r.group.Abort("enough")
			return
		}
		g.Replay(r.stream)
		r.Equal(allOnes, r.save(x.Buffer)())
	})
}
