package processgroup

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
	"lccl/store"
)

func TestAMismatchReachesEveryRank(t *testing.T) {
	newWorld(t, 3).each(func(g *Group) {
		assertUsable(t, g)
		err := g.Do(t.Context(), AllReduce(zeros(4+g.Rank()/2), Sum))
		assertFault(t, err, backends.ErrMismatch, 2)
		var op *OpError
		if assert.ErrorAs(t, err, &op) {
			assert.Equal(t, []any{"world", g.Rank(), "all_reduce", uint64(2)}, []any{op.Group, op.Rank, op.Op, op.Seq})
		}
		assertFault(t, g.Err(), backends.ErrMismatch, 2)
		assertFault(t, g.Do(t.Context(), Send(zeros(1), 0, 0)), backends.ErrMismatch, 2)
	})
}

func TestATimeoutNamesTheLateRank(t *testing.T) {
	w := meet(t, store.NewMemory(), 3, Options{Name: "dp", GlobalRanks: []int{4, 5, 6}})
	w.assertUsable(t)
	patient := start(t, w[1], Broadcast(zeros(1), 0))
	require.NoError(t, w[0].SetTimeout(3*brief))
	assert.EqualError(t, w[0].Do(t.Context(), Broadcast(zeros(1), 0)), "lccl: group dp, rank 0, broadcast #2: timed out: "+
		"broadcast reached its timeout of 450ms waiting for rank 2 (last reached all_reduce #1); "+
		"rank 2 of this group is global rank 6")
	assertFault(t, patient.Synchronize(), backends.ErrTimeout, 2)
	assertFault(t, w[2].Do(t.Context(), Broadcast(zeros(1), 0)), backends.ErrTimeout, 2)
}

func TestEveryKindOfWaitTimesOut(t *testing.T) {
	for _, c := range []struct {
		size    int
		request Request
		text    string
	}{
		{2, Barrier(), "for rank 1 (no collective started yet)"},
		{3, MonitoredBarrier(), "Ranks 1, 2 failed to pass monitoredBarrier"},
		{2, Send(zeros(1<<17), 1, 5), "rank 1"},
		{2, Recv(zeros(1), 1, 5), "rank 1"},
		{2, Recv(zeros(1), AnySource, 5), "any rank"},
		{1, Recv(zeros(1), AnySource, 5), "any rank"},
		{1, Recv(zeros(1), 0, 5), "rank 0"},
	} {
		r := c.request.WithTimeout(10 * time.Millisecond)
		background := start(t, newWorld(t, c.size)[0], r)
		for _, err := range []error{completion(background), newWorld(t, c.size)[0].Do(t.Context(), r)} {
			assert.ErrorIs(t, err, backends.ErrTimeout)
			assert.ErrorContains(t, err, c.text)
		}
	}
}

func TestATimeoutRunsFromTheStart(t *testing.T) {
	w := newWorld(t, 2)
	start(t, w[0], Barrier())
	queued := start(t, w[0], Barrier().WithTimeout(4*brief))
	assert.NotErrorIs(t, queued.Wait(5*brief), backends.ErrTimeout)
	start(t, w[1], Barrier())
	start(t, w[1], Barrier())
	assert.NoError(t, queued.Synchronize())
}

func TestCancellation(t *testing.T) {
	w := newWorld(t, 3)
	reason := errors.New("shutting down")
	ctx, cancel := context.WithCancelCause(t.Context())
	waiting := start(t, w[1], Barrier())
	time.AfterFunc(brief, func() { cancel(reason) })
	err := w[0].Do(ctx, Barrier())
	assert.ErrorIs(t, err, reason)
	assert.ErrorIs(t, err, context.Canceled)
	assertFault(t, waiting.Synchronize(), backends.ErrAborted, 0)
	assert.ErrorContains(t, waiting.Err(), "rank 0 aborted the group: shutting down")

	w = newWorld(t, 2)
	assert.ErrorIs(t, w[0].Do(ctx, Barrier()), reason)
	_, err = w[0].Split(ctx, 0, 0, Options{})
	assert.ErrorIs(t, err, reason)
	w.assertUsable(t) // nothing had begun
}

func TestAContextsDeadlineBlamesTheLateRank(t *testing.T) {
	for _, limit := range []time.Duration{brief / 3, brief} {
		w := newWorld(t, 2)
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		err := w[0].Do(ctx, Barrier())
		cancel()
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assertFault(t, err, backends.ErrTimeout, 1)
	}
}

func TestEndingAGroupReleasesEveryWaiter(t *testing.T) {
	for _, c := range []struct {
		end         func(*Group)
		here, there error
	}{
		{func(g *Group) { g.Abort("enough") }, backends.ErrAborted, backends.ErrAborted},
		{func(g *Group) { giveUp(t, g) }, backends.ErrClosed, backends.ErrPeerLost},
	} {
		w := newWorld(t, 3)
		called := make(chan error, 4)
		for _, r := range []Request{Barrier(), Barrier(), Recv(zeros(1), 2, 0), Send(zeros(1<<17), 2, 0)} {
			start(t, w[0], r).Future().OnDone(func(_ Result, err error) { called <- err })
		}
		together(6, func(i int) {
			switch i {
			case 0:
				assert.ErrorIs(t, w[0].Do(t.Context(), Barrier()), c.here)
			case 1:
				assert.ErrorIs(t, w[0].Do(t.Context(), Recv(zeros(1), AnySource, 1)), c.here)
			case 2:
				assertFault(t, w[1].Do(t.Context(), Recv(zeros(1), 0, 0)), c.there, 0)
			default:
				time.Sleep(brief / 3)
				c.end(w[0])
			}
		})
		for range cap(called) {
			assert.ErrorIs(t, <-called, c.here)
		}
		_, err := w[0].Start(Barrier())
		assert.ErrorIs(t, err, c.here)
		assert.ErrorIs(t, w[0].Err(), c.here)
	}
}

func TestEndingAGroupRacesWithItsUse(t *testing.T) {
	for round := range 60 {
		w := newWorld(t, 2)
		together(5, func(i int) {
			if i == 4 {
				if time.Sleep(time.Duration(round) * 20 * time.Microsecond); round%2 == 0 {
					w[0].Abort("")
				}
				assert.NoError(t, w[0].Close())
				return
			}
			g, data := w[i%2], zeros(chunked)
			r := []Request{AllReduce(data, Sum), AllReduce(data, Sum), Send(data, 1, 0), Recv(data, 0, 0)}[i]
			var err error
			for n := 0; err == nil && n < 50; n++ {
				err = g.Do(t.Context(), r)
			}
			if err != nil {
				assert.Regexp(t, "aborted: |closed: |peer lost: ", err.Error())
			}
		})
	}
}

// runVictim is the last rank of two groups, until it is killed.
func runVictim(url string) error {
	ctx := context.Background()
	s, err := store.Open(ctx, url, 1)
	if err != nil {
		return err
	}
	pair, err := New(ctx, s, 1, 2, Options{Name: "pair", Timeout: hang})
	if err != nil {
		return err
	}
	all, err := New(ctx, s, 2, 3, Options{Timeout: hang})
	time.Sleep(hang)
	return errors.Join(err, pair.Close(), all.Close())
}

// startVictim returns a process, a group in which it is rank 1, and the others of a group in which it is rank 2.
func startVictim(t *testing.T) (*subprocess.Process, *Group, world) {
	unavailable.SkipIfQuick(t)
	url := "file://" + filepath.Join(t.TempDir(), "store")
	victim, err := subprocess.Start(subprocess.Self("victim", url))
	require.NoError(t, err)
	t.Cleanup(func() {
		victim.Kill()
		output, err := victim.Wait(hang)
		assert.ErrorContains(t, err, "killed", output)
	})
	s, err := store.Open(t.Context(), url, 0)
	require.NoError(t, err)
	defer s.Close()
	pair, err := New(t.Context(), s, 0, 2, Options{Name: "pair", Timeout: hang})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pair.Close()) })
	all, errs := make(world, 2), make([]error, 2)
	together(2, func(rank int) { all[rank], errs[rank] = New(t.Context(), s, rank, 3, Options{Timeout: hang}) })
	require.NoError(t, errors.Join(errs...))
	t.Cleanup(func() { all.close(t) })
	return victim, pair, all
}

func TestADeathFailsTheGroupsOfThatProcessAndNoOther(t *testing.T) {
	victim, pair, all := startVictim(t)
	survivors := newWorld(t, 2)

	victim.Kill()
	all.each(func(g *Group) { assertFault(t, g.Do(t.Context(), Barrier()), backends.ErrDied, 2) })
	assertFault(t, pair.Err(), backends.ErrPeerLost, 1)
	survivors.assertUsable(t)
	all.shrink(t, Options{}).assertUsable(t)
}

func TestRanksThatNeverWaitLearnOfADeath(t *testing.T) {
	victim, _, all := startVictim(t)
	victim.Kill()
	all.each(func(g *Group) {
		var err error
		for start := time.Now(); err == nil && time.Since(start) < hang; {
			if err = g.Do(t.Context(), Send(zeros(1), g.Rank(), 0)); err == nil {
				err = g.Do(t.Context(), Recv(zeros(1), g.Rank(), 0))
			}
		}
		assertFault(t, err, backends.ErrDied, 2)
	})
}

func TestAnIdleGroupLearnsOfADeathWhenAsked(t *testing.T) {
	victim, pair, _ := startVictim(t)
	victim.Kill()
	require.Eventually(t, func() bool { return pair.Err() != nil }, hang, time.Millisecond)
	assertFault(t, pair.Err(), backends.ErrDied, 1)
}

func TestOnFailure(t *testing.T) {
	w := newWorld(t, 2)
	var heard []error
	hear := func(err error) { heard = append(heard, err) }
	w[0].OnFailure(func(error) { panic("in a callback") })
	w[0].OnFailure(hear)
	w.assertUsable(t)
	w[1].Abort("enough")
	require.Empty(t, heard)
	for range 2 {
		require.Error(t, w[0].Do(t.Context(), Barrier()))
		require.Len(t, heard, 1)
	}
	w[0].OnFailure(hear)
	require.Len(t, heard, 2)
	for _, err := range heard {
		assertFault(t, err, backends.ErrAborted, 1)
	}

	alone := newWorld(t, 1)
	alone[0].OnFailure(hear)
	alone.close(t)
	require.ErrorIs(t, heard[2], backends.ErrClosed)
}

// A buggy backend is the engine, but rank 0 panics when it starts an operation.
type buggy struct{ backends.Collectives }

type panicking struct{ backends.Communicator }

func (panicking) Start(*backends.Op) (backends.Execution, error) { panic("a slip") }

func (b buggy) NewCommunicators(ctx context.Context, c backends.Clique, ranks []backends.LocalRank) ([]backends.Communicator, error) {
	comms, err := b.Collectives.NewCommunicators(ctx, c, ranks)
	for i, comm := range comms {
		if comm.Rank() == 0 {
			comms[i] = panicking{comm}
		}
	}
	return comms, err
}

func TestABackendsPanicFailsTheGroupWhichStillCloses(t *testing.T) {
	for _, queued := range []bool{false, true} {
		meet(t, store.NewMemory(), 2, Options{Backend: buggy{lccl.New()}}).each(func(g *Group) {
			var err error
			if request := AllReduce(zeros(1<<16), Sum); queued {
				err = start(t, g, request).Wait(hang)
			} else {
				err = g.Do(t.Context(), request)
			}
			assert.ErrorContains(t, err, "a bug in lccl: a slip")
			assert.NoError(t, g.Close())
		})
	}
}
