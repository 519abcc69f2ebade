package membership

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/topology"
)

// large is a size at which a rank watches only some of the others.
const large = topology.WatchAll + 8

func requireBlames(t *testing.T, err, class error, rank int) {
	t.Helper()
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.ErrorIs(t, err, class)
	require.Equal(t, []int{rank}, fault.Ranks)
}

func TestEverySurvivorLearnsOfADeathWhoeverHasLeft(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := 2 + random.IntN(large)
		order, leavers := random.Perm(size), random.IntN(size-1)
		victim, survivors := order[leavers], order[leavers+1:]
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			simulate(t, size, func(t *testing.T, w *simWorld) {
				w.start()
				for _, rank := range order[:leavers] {
					w.ranks[rank].Leave()
					time.Sleep(time.Duration(random.IntN(10)) * latency)
				}
				w.settle()
				for _, r := range w.ranks {
					require.NoError(t, r.failure, "leaving is no failure")
					require.False(t, slices.ContainsFunc(order[leavers:], r.IsAway))
				}
				w.kill(victim)
				w.settle()
				for _, rank := range survivors {
					requireBlames(t, w.ranks[rank].failure, backends.ErrDied, victim)
					require.False(t, slices.ContainsFunc(survivors, w.ranks[rank].Gone))
				}
			})
		})
	}
}

func TestABrokenConnectionIsMadeAgain(t *testing.T) {
	for _, cause := range []error{syscall.ECONNRESET, syscall.ETIMEDOUT} {
		for _, call := range []error{nil, new(session.Unreachable), &session.Unreachable{Rejected: true}} {
			simulate(t, 2, func(t *testing.T, w *simWorld) {
				w.start()
				w.sever(1, cause, call)
				w.settle() // for longer than the limit, which an idle clique does not mind
				w.sever(1, nil, nil)
				w.settle()
				require.NoError(t, w.ranks[0].failure)
				w.kill(1)
				w.settle()
				requireBlames(t, w.ranks[0].failure, backends.ErrDied, 1)
			})
		}
	}
}

func TestSilenceEndsAnIdleCliqueIfAskedToButIsNoProof(t *testing.T) {
	for _, cause := range []error{syscall.ECONNRESET, syscall.ETIMEDOUT} {
		simulate(t, 2, func(t *testing.T, w *simWorld) {
			w.ranks[0].silence.EvenIfIdle = true
			w.start()
			w.sever(1, cause, &session.Unreachable{Rejected: true})
			time.Sleep(19 * time.Second)
			// A kernel that reports silence has waited for the limit already.
			require.Equal(t, errors.Is(cause, syscall.ETIMEDOUT), w.ranks[0].hasFailed())
			w.settle()
			requireBlames(t, w.ranks[0].failure, backends.ErrUnreachable, 1)
			assert.ErrorContains(t, w.ranks[0].failure, "not answered for 20s")
			w.kill(1)
			w.settle()
			assert.False(t, w.ranks[0].Gone(1))
			assert.True(t, w.ranks[0].MayComeBack(1, &session.Unreachable{Rejected: true}))
		})
	}
}

func TestSilenceEndsACliqueWhoseOperationHasWaitedForTheLimit(t *testing.T) {
	simulate(t, 2, func(t *testing.T, w *simWorld) {
		w.start()
		w.ranks[0].Unanswered(1, 19*time.Second, errors.New("no sign"))
		require.NoError(t, w.ranks[0].failure)
		w.ranks[0].Unanswered(1, 20*time.Second, errors.New("no sign"))
		requireBlames(t, w.ranks[0].failure, backends.ErrUnreachable, 1)
		host, _ := os.Hostname()
		assert.ErrorContains(t, w.ranks[0].failure, fmt.Sprintf("its host %q has not answered for 20s (LCCL_HEARTBEAT_TIMEOUT): no sign", host))
		w.settle()
	})
}

func TestAGoodbyeIsNotLostWithItsConnection(t *testing.T) {
	simulate(t, 2, func(t *testing.T, w *simWorld) {
		w.start()
		w.sever(1, syscall.ECONNRESET, nil)
		w.close(1)
		w.settle()
		assert.True(t, w.ranks[0].HasLeft(1))
	})
}

func TestAnOutageAtTheStartIsSurvivedForLongerIfTheHostHasAnsweredBefore(t *testing.T) {
	for _, c := range []struct {
		outage          time.Duration
		known, survived bool
	}{{5 * time.Second, false, true}, {15 * time.Second, false, false}, {15 * time.Second, true, true}, {25 * time.Second, true, false}} {
		simulate(t, 2, func(t *testing.T, w *simWorld) {
			w.sever(1, nil, &session.Unreachable{ReachedBefore: c.known})
			time.AfterFunc(c.outage, func() { w.sever(1, nil, nil) })
			w.start()
			assert.Equal(t, c.survived, w.ranks[0].failure == nil, "%+v", c)
			assert.Equal(t, c.survived, w.ranks[0].Watches(1), "%+v", c)
		})
	}
}

func TestARankThatCannotBeReachedAtTheStartIsAFailure(t *testing.T) {
	for call, class := range map[*session.Unreachable]error{{}: backends.ErrUnreachable, {Rejected: true}: backends.ErrUnreachable, {Exhausted: true}: backends.ErrSystem} {
		simulate(t, 2, func(t *testing.T, w *simWorld) {
			require.Equal(t, []int{1}, w.ranks[0].Unwatched())
			w.sever(1, nil, call)
			w.start()
			assert.ErrorIs(t, w.ranks[0].failure, class)
			assert.False(t, w.ranks[0].Gone(1))
			assert.Empty(t, w.ranks[1].Unwatched())
		})
	}
}

func TestARankIsNotGoneForThoseThatItLeftOut(t *testing.T) {
	for _, early := range []bool{false, true} { // a watcher may come before the news, or after
		simulate(t, 3, func(t *testing.T, w *simWorld) {
			if !early {
				w.start()
			}
			w.ranks[0].LeaveOut([]int{2})
			w.ranks[0].Supersede()
			if early {
				w.start()
			}
			w.kill(0)
			w.settle()
			assert.True(t, w.ranks[1].Gone(0))
			assert.False(t, w.ranks[2].Gone(0))
			assert.True(t, w.ranks[2].Superseded())
		})
	}
}

func TestNewsReachesRanksThatDoNotWatchItsSource(t *testing.T) {
	simulate(t, large, func(t *testing.T, w *simWorld) {
		w.ranks[5].Failed(errors.New("by hand")) // before anyone watches
		w.start()
		w.ranks[7].Supersede()
		w.settle()
		for _, r := range slices.Delete(slices.Clone(w.ranks), 5, 6) {
			requireBlames(t, r.failure, backends.ErrAborted, 5)
			assert.True(t, r.Superseded())
		}
	})
}

func TestAGoodbyeSparesCallsToThoseThatLeftBefore(t *testing.T) {
	simulate(t, large, func(t *testing.T, w *simWorld) {
		w.start()
		for _, r := range slices.Backward(w.ranks[1:]) {
			calls := r.calls
			r.Leave()
			w.settle()
			defer func() { assert.Equal(t, calls, r.calls, "rank %d was called after it left", r.rank) }()
		}
		for rank := 1; rank < large; rank++ {
			assert.True(t, w.ranks[0].Gone(rank), "rank %d", rank)
		}
	})
}

func TestOnlyAnEndStopsTheCallsForALink(t *testing.T) {
	const watchedRank, unwatchedRank = 1, 6
	refused := &session.Unreachable{Rejected: true}
	stays, dies := func(*simWorld, int) {}, (*simWorld).kill
	leaves := func(w *simWorld, peer int) { w.ranks[peer].Leave() }
	leavesSecond := func(w *simWorld, peer int) {
		w.ranks[unwatchedRank-1].Leave()
		w.settle()
		leaves(w, peer)
	}
	rejects := func(w *simWorld, peer int) { w.sever(peer, syscall.ECONNRESET, refused) }
	for name, c := range map[string]struct {
		cause   error
		then    func(w *simWorld, peer int)
		givesUp bool
		failure error
	}{
		"closed as it left":          {io.EOF, leaves, true, nil},
		"refused as it left":         {refused, leaves, true, nil},
		"refused as its watcher did": {refused, leavesSecond, true, nil},
		"refused as it died":         {refused, dies, true, backends.ErrDied},
		"closed by a proxy":          {io.EOF, stays, false, nil},
		"reset by a firewall":        {syscall.ECONNRESET, stays, false, nil},
		"refused by a firewall":      {refused, rejects, false, nil},
		"called in vain":             {new(session.Unreachable), stays, false, nil},
		"no descriptor to call it":   {&session.Unreachable{Exhausted: true}, stays, false, nil}, // its link decides
	} {
		for _, peer := range []int{watchedRank, unwatchedRank} {
			simulate(t, large, func(t *testing.T, w *simWorld) {
				w.start()
				require.Equal(t, peer == watchedRank, w.ranks[0].Watches(peer))
				c.then(w, peer)
				w.settle()
				assert.Equal(t, c.givesUp, w.ranks[0].GivesUp(peer, c.cause), "%s, rank %d", name, peer)
				w.settle()
				assert.ErrorIs(t, w.ranks[0].failure, c.failure, name)
			})
		}
	}
}

func TestCloseDoesNotWaitLongForAStoppedWatcher(t *testing.T) {
	simulate(t, 2, func(t *testing.T, w *simWorld) {
		conn, err := w.ranks[0].Watch(t.Context(), 1)
		require.NoError(t, err)
		began := time.Now()
		w.ranks[1].Close()
		assert.Less(t, time.Since(began), time.Second) // of virtual time
		assert.NoError(t, w.ranks[0].hear(1, conn), "the goodbye is there to be read")
	})
}
