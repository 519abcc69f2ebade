//go:build cgo

package gpujobs

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/internal/trace"
	pg "lccl/processgroup"
)

func sumOfRamps() []float32 {
	total := make([]float32, few)
	for from := range size {
		add(total, ramp(from, few))
	}
	return total
}

// Rank 1's stream is held until all ranks have launched, and its input comes only after that.
func TestStartDoesNotWaitForTheDevice(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) {
		r.sum(r.group)
		x, input, release := r.blank(few), r.tensor(ramp(r.me, few)), func() {}
		if r.me == 1 {
			release = r.gpu.Hold(r.stream)
		}
		r.gpu.Must(func() error { return r.stream.Copy(x.pointer, input.pointer, x.Size()) })
		first, second := r.start(r.group, pg.AllReduce(x.Buffer, pg.Sum)), r.start(r.group, pg.AllReduce(x.Buffer, pg.Max))
		r.False(r.finishes(r.stream, moment))
		r.False(first.IsCompleted() || second.IsCompleted())
		_, measured := first.Duration()
		r.False(measured)
		r.NoError(r.group.Do(r.ctx, pg.Barrier()), "the host's collectives go on meanwhile")

		released := time.Now()
		release()
		r.NoError(second.Wait(hang))
		r.True(first.IsCompleted())
		r.Equal(sumOfRamps(), x.read())
		duration, measured := first.Duration()
		r.True(measured)
		r.Positive(duration)
		if r.me == 1 {
			r.LessOrEqual(duration, time.Since(released), "the time in the stream's queue was counted")
		}
	})
}

// orderAcrossStreams has a copy on one stream follow a sum on another, which is held for at most patience.
func orderAcrossStreams(r *rank, patience time.Duration) error {
	r.sum(r.group)
	x, copied, other := r.tensor(ramp(r.me, few)), r.blank(few), r.gpu.NewStream()
	release := r.gpu.Hold(r.stream)
	summing := r.start(r.group, pg.AllReduce(x.Buffer, pg.Sum))
	copying, err := r.group.Start(r.on(other, pg.AllReduceInto(copied.Buffer, x.Buffer, pg.Max)))
	r.NoError(err)
	for began := time.Now(); slices.Equal(copied.read(), blank(few)) && time.Since(began) < patience; {
		time.Sleep(time.Millisecond)
	}
	r.meet()
	release()
	if err := errors.Join(summing.Wait(hang), copying.Wait(hang)); err != nil {
		return err
	}
	if got := copied.read(); !slices.Equal(got, sumOfRamps()) {
		return fmt.Errorf("the second operation read %v", got)
	}
	return nil
}

func TestCollectivesKeepTheirOrderAcrossStreams(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) { r.NoError(orderAcrossStreams(r, moment)) })
}

func TestADroppedStreamWaitIsNoticed(t *testing.T) {
	job{doubled: true}.with(t, []string{"lccl", "nccl"}, func(r *rank) {
		gpusim.IgnoreWaits(r.t)
		r.ErrorContains(orderAcrossStreams(r, hang), "the second operation read")
	})
}

func TestCloseLetsTheDeviceFinish(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) {
		r.sum(r.group)
		x := r.tensor(ramp(r.me, few))
		r.meet()
		if r.me == 1 {
			time.AfterFunc(moment, r.gpu.Hold(r.stream))
		}
		work := r.start(r.group, pg.AllReduce(x.Buffer, pg.Sum))
		r.NoError(r.group.Close())
		r.True(work.IsCompleted())
		r.NoError(work.Err())
		r.Equal(sumOfRamps(), x.read())
		r.ErrorIs(r.do(r.group, pg.Barrier()), backends.ErrClosed)
	})
}

// recorded returns what this rank has dumped of its GPU's operations, the earliest first.
func (r *rank) recorded(folder string) (dump trace.Dump) {
	paths, err := filepath.Glob(filepath.Join(folder, fmt.Sprintf("*-rank%d.json", r.me)))
	r.NoError(err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		r.NoError(err)
		var one trace.Dump
		r.NoError(json.Unmarshal(text, &one))
		if one.Group == "world:cuda" {
			dump = one
		}
	}
	slices.Reverse(dump.Operations)
	return dump
}

func TestTheFlightRecorderHasTheOperations(t *testing.T) {
	job{}.with(t, []string{"auto"}, func(r *rank) {
		r.sum(r.group)
		r.NoError(r.group.Do(r.ctx, pg.Barrier()))
		r.NoError(r.do(r.group, pg.Broadcast(r.blank(5).Buffer, 2)))
		in, out := r.blank(2), r.blank(2*size)
		release := r.gpu.Hold(r.stream)
		work := r.start(r.group, pg.AllGather(pg.Even(out.Buffer), in.Buffer))
		r.NoError(pg.DumpTrace(r.folder))
		release()
		r.NoError(work.Wait(hang))

		var lines []string
		for _, o := range r.recorded(r.folder).Operations {
			lines = append(lines, fmt.Sprintf("#%d %s of %d %s: %s", o.Seq, o.Name, o.Inputs, o.DType, o.State))
		}
		r.Equal([]string{
			"#1 all_reduce of 33 float32: done", "#2 broadcast of 5 float32: done", "#3 all_gather of 2 float32: running",
		}, lines)
	})
}
