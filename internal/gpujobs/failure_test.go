//go:build cgo

package gpujobs

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/internal/trace"
	pg "lccl/processgroup"
)

// culprit is the rank that goes wrong.
const culprit = 1

// stall connects the ranks, and has all but the culprit launch a sum.
func (r *rank) stall() (work *pg.Work) {
	r.sum(r.group)
	if r.me != culprit {
		work = r.start(r.group, pg.AllReduce(r.blank(few).Buffer, pg.Sum))
	}
	r.meet()
	return work
}

func (r *rank) dieIfCulprit() {
	if r.me == culprit {
		r.NoError(unix.Kill(os.Getpid(), unix.SIGKILL))
	}
}

func surviveADeath(r *rank) {
	work := r.stall()
	r.dieIfCulprit()
	r.failsWith(work.Wait(hang), backends.ErrDied, culprit)
	r.failsWith(r.do(r.group, pg.Barrier()), backends.ErrDied, culprit)

	survivors := r.keep(r.group.Shrink(r.ctx, pg.Options{}))
	r.NoError(r.group.Close())
	r.Equal([]int{0, 2}, survivors.GlobalRanks())
	r.sum(survivors)
}

func TestAKilledRankIsNamedAndLeftBehind(t *testing.T) {
	job{victim: culprit}.with(t, everyBackend, surviveADeath)
}

func TestAKilledRankOnAnotherHost(t *testing.T) {
	job{victim: culprit, env: twoHosts}.with(t, []string{"lccl", "nccl"}, surviveADeath)
}

func TestARankKilledBeforeConnecting(t *testing.T) {
	job{victim: culprit}.with(t, []string{"auto"}, func(r *rank) {
		r.meet()
		r.dieIfCulprit()
		r.failsWith(r.do(r.group, pg.Barrier()), backends.ErrDied, culprit)
	})
}

func TestARankThatHasLeft(t *testing.T) {
	t.Parallel()
	for when, j := range map[string]job{"Connected": {}, "Unconnected": {}, "UnconnectedOnAnotherHost": {env: twoHosts}} {
		j.backend = "auto"
		t.Run(when, func(t *testing.T) {
			j.run(t, func(r *rank) {
				if when == "Connected" {
					r.sum(r.group)
					r.meet() // or the failure could catch a rank that has yet to finish the sum
				}
				if r.me == culprit {
					r.NoError(r.group.Close())
				} else {
					r.failsWith(r.do(r.group, pg.Barrier()), backends.ErrPeerLost, culprit)
				}
				r.meet()
			})
		})
	}
}

// brief is a timeout that is meant to pass, but not before the ranks that do come have come.
const brief = time.Second

func TestATimeoutNamesTheLateRank(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) {
		r.sum(r.group)
		r.meet()
		r.timeOut()
	})
}

func TestATimeoutWhileConnecting(t *testing.T) {
	job{}.with(t, []string{"auto"}, func(r *rank) {
		r.meet()
		r.timeOut()
	})
}

func (r *rank) timeOut() {
	request := pg.AllReduce(r.blank(few).Buffer, pg.Sum).WithTimeout(brief)
	if r.me != culprit {
		r.failsWith(r.do(r.group, request), backends.ErrTimeout, culprit)
	}
	r.meet()
	if r.me == culprit {
		r.failsWith(r.do(r.group, request), backends.ErrTimeout, culprit)
	}
}

func TestATimeoutNamesTheRankWhoseStreamIsLate(t *testing.T) {
	traced := func(int) []string { return []string{"LCCL_TRACE_DIR=" + t.TempDir()} }
	job{env: traced}.with(t, []string{"auto"}, func(r *rank) {
		r.sum(r.group)
		x, release := r.blank(few), func() {}
		if r.me == culprit {
			release = r.gpu.Hold(r.stream)
		}
		r.meet()
		err := r.do(r.group, pg.AllReduce(x.Buffer, pg.Sum).WithTimeout(brief))
		release()
		r.failsWith(err, backends.ErrTimeout, culprit)
		dump := r.recorded(os.Getenv("LCCL_TRACE_DIR"))
		r.Equal([]int{culprit}, dump.Failure.Ranks)
		r.Equal(trace.Failed, dump.Operations[1].State)
	})
}

// disagree runs a sum in which the culprit has fewer elements, and returns its tensor.
func (r *rank) disagree() tensor {
	r.sum(r.group)
	x := r.blank([]int{24, 17, 24}[r.me])
	err := r.do(r.group, pg.AllReduce(x.Buffer, pg.Sum))
	r.ErrorIs(err, backends.ErrMismatch)
	for _, words := range []string{`group world:cuda`, `all_reduce #2`, `rank 1\b`, `\b17 float32`, `rank [02]\b`, `\b24 float32`} {
		r.Regexp(words, err.Error())
	}
	r.True(r.finishes(r.stream, hang))
	return x
}

func TestAMismatchShowsBothSides(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) {
		r.disagree()
		r.ErrorIs(r.group.Do(r.ctx, pg.Barrier()), backends.ErrMismatch, "the host's operations fail too")
	})
}

func TestCheckingFirstKeepsAMismatchOffTheDevice(t *testing.T) {
	job{env: everywhere("LCCL_CHECK_FIRST=1")}.with(t, []string{"nccl", "nvshmem"}, func(r *rank) {
		x := r.disagree()
		r.Equal(blank(x.Len()), x.read())
		if r.backend == "nccl" && !gpusim.Real() {
			r.EqualValues(1, gpusim.NCCL.Call("sim_nccl_calls", "ncclAllReduce", r.gpu.Ordinal))
		}
	})
}

func TestAbortReleasesTheStreams(t *testing.T) {
	job{}.with(t, everyBackend, func(r *rank) {
		work := r.stall()
		if r.me != culprit {
			r.False(r.finishes(r.stream, moment))
		}
		if r.meet(); r.me == culprit {
			r.group.Abort("enough")
			return
		}
		r.failsWith(work.Wait(hang), backends.ErrAborted, culprit)
		r.ErrorContains(work.Err(), "enough")
	})
}

func TestAnInterruptEndsConnecting(t *testing.T) {
	job{}.with(t, []string{"auto"}, func(r *rank) {
		if r.meet(); r.me == culprit {
			ctx, cancel := context.WithCancelCause(r.ctx)
			time.AfterFunc(moment, func() { cancel(errors.New("interrupted")) })
			r.ErrorContains(r.group.Do(ctx, r.on(r.stream, pg.Barrier())), "interrupted")
			r.group.Abort("in case it was cancelled before it began")
		}
		r.meet()
		r.failsWith(r.group.Err(), backends.ErrAborted, culprit)
	})
}

func TestADeviceErrorReachesEveryRank(t *testing.T) {
	job{doubled: true}.with(t, everyBackend, func(r *rank) {
		work := r.stall()
		release := func() {}
		if r.me == culprit {
			release = r.gpu.Hold(r.stream)
			work = r.start(r.group, pg.AllReduce(r.blank(few).Buffer, pg.Sum))
			gpusim.FailDevice(r.t, r.gpu.Ordinal, gpusim.IllegalAddress)
		}
		err := work.Wait(hang)
		r.meet()
		gpusim.FailDevice(r.t, r.gpu.Ordinal, 0) // so that the test can look at the stream
		release()
		r.failsWith(err, backends.ErrSystem, culprit)
		r.ErrorContains(err, "illegal memory access")
	})
}

func TestAnErrorOfNCCLReachesEveryRank(t *testing.T) {
	const systemError = 2
	job{doubled: true}.with(t, []string{"nccl"}, func(r *rank) {
		r.sum(r.group)
		r.meet()
		if r.me == culprit {
			work := r.start(r.group, pg.Barrier())
			gpusim.NCCL.Call("sim_nccl_fail", r.gpu.Ordinal, systemError)
			r.Error(work.Wait(hang))
		}
		r.meet()
		r.failsWith(r.group.Err(), backends.ErrSystem, culprit)
		r.ErrorContains(r.group.Err(), "NCCL")
	})
}
