package lccl

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
)

// layouts have the settings of five ranks.
var layouts = map[string][]string{
	"shm":   slices.Repeat([]string{""}, 5),
	"tcp":   slices.Repeat([]string{"LCCL_TRANSPORT=tcp"}, 5),
	"mixed": {"LCCL_HOST_ID=a", "LCCL_HOST_ID=b", "LCCL_HOST_ID=a", "LCCL_HOST_ID=b", "LCCL_HOST_ID=c"},
}

func inEachLayout(t *testing.T, test func(t *testing.T, j job)) {
	for name, settings := range layouts {
		t.Run(name, func(t *testing.T) { test(t, startJob(t, settings...)) })
	}
}

func TestProcessesSumAndLeakNothing(t *testing.T) {
	inEachLayout(t, func(t *testing.T, j job) {
		var before [][]string
		for _, p := range j {
			before = append(before, descriptorsOf(t, p.Pid()))
		}
		for range 2 {
			j.must(connectOrder)
			j.sums()
			j.pass(0, 2)
			j.pass(4, 1)
			require.Positive(t, j[0].mappings())
			j.must(order{Do: "close"})
			for rank, p := range j {
				assert.Equal(t, before[rank], descriptorsOf(t, p.Pid()), "rank %d", rank)
				assert.Zero(t, p.mappings(), "rank %d", rank)
			}
		}
	})
}

func TestKilledRankIsNamedByEverySurvivor(t *testing.T) {
	for _, victim := range []int{0, 3} {
		t.Run(fmt.Sprint(victim), func(t *testing.T) {
			inEachLayout(t, func(t *testing.T, j job) {
				j.must(connectOrder)
				j.sums()
				child := j[victim].must(order{Do: "start a child"}).N
				defer func() { assert.NoError(t, unix.Kill(child, unix.SIGKILL), "the child outlives the rank") }()
				survivors := j.without(victim)
				for _, p := range survivors {
					if p.rank == 4 {
						p.tell(order{Do: "recv", N: 1})
					} else {
						p.tell(order{Do: "sum", N: 70_001})
					}
				}
				j[victim].kill()
				for _, p := range survivors {
					assertLost(t, p.hear(), victim)
				}
			})
		})
	}
}

func TestKilledRankIsNamedWhenNoOneWaitsForIt(t *testing.T) {
	inEachLayout(t, func(t *testing.T, j job) {
		j.must(connectOrder)
		j[4].tell(order{Do: "recv", N: 0})
		j[1].kill()
		assertLost(t, j[4].hear(), 1)
	})
}

func assertLost(t *testing.T, r reply, rank int) {
	t.Helper()
	assert.Equal(t, backends.ErrPeerLost.Error(), r.Class, r.Err)
	assert.Equal(t, []int{rank}, r.Ranks, r.Err)
	assert.Contains(t, r.Err, fmt.Sprintf("rank %d died", rank))
}

func TestStoppedRankIsAwaitedAndDoesNoHarm(t *testing.T) {
	inEachLayout(t, func(t *testing.T, j job) {
		const stopped = 3
		j.must(connectOrder)
		j.must(order{Do: "sum", N: 1})
		j[stopped].stop()
		others := j.without(stopped)
		others.must(order{Do: "begin a sum", N: 70_001})
		for _, p := range others {
			// On a busy machine, a healthy rank may be too slow for one roll call.
			r := p.must(order{Do: "call the roll"})
			for tries := 1; len(r.Ranks) > 1 && tries < 10; tries++ {
				r = p.must(order{Do: "call the roll"})
			}
			assert.Equal(t, []int{stopped}, r.Ranks, r.Text)
			assert.Contains(t, r.Text, "rank 3 (")
		}
		j[stopped].resume()
		j[stopped].tell(order{Do: "sum", N: 70_001})
		others.must(order{Do: "finish"})
		require.Empty(t, j[stopped].hear().Err)
		j.sums()
	})
}

func TestOneHostOpensNoTCPSocket(t *testing.T) {
	j := startJob(t, "", "", "")
	j.must(connectOrder)
	j.sums()
	j.pass(2, 0)
	for _, p := range j {
		listening, connected := socketsOf(t, p.Pid())
		assert.Zero(t, listening+connected, "rank %d", p.rank)
	}
}

func TestRanksThatCannotShareMemory(t *testing.T) {
	for name, obstruct := range map[string]func(j job){
		"a follower cannot map it": func(j job) { j[2].must(order{Do: "halve the rings"}) },
		// There is room for one rank's memory, but not for three's.
		"the leader cannot make it": func(j job) { j[0].limit(unix.RLIMIT_FSIZE, 2<<20) },
	} {
		t.Run(name, func(t *testing.T) {
			j := startJob(t, "", "", "")
			obstruct(j)
			j.must(connectOrder)
			j.sums()
			for _, p := range j {
				_, connected := socketsOf(t, p.Pid())
				assert.Positive(t, connected, "rank %d", p.rank)
			}
			j.must(order{Do: "close"})

			j.must(order{Do: "set", Text: "LCCL_TRANSPORT=shm"})
			for _, r := range j.do(connectOrder) {
				assert.Equal(t, backends.ErrSystem.Error(), r.Class, r.Err)
				assert.Regexp(t, "LCCL_TRANSPORT is shm, but rank (2 .* has \\d+ bytes|0 .*file too large)", r.Err)
			}
		})
	}
}

func TestConnectionsOpenWhenFirstNeeded(t *testing.T) {
	j := startJob(t, "LCCL_HOST_ID=a", "LCCL_HOST_ID=a", "LCCL_HOST_ID=b", "LCCL_HOST_ID=b")
	settlesAt := func(want int) {
		t.Helper()
		assert.EventuallyWithT(t, func(c *assert.CollectT) {
			_, connected := socketsOf(t, j[3].Pid())
			assert.Equal(c, want, connected)
		}, patienceOfTests, 10*time.Millisecond)
	}
	j.must(order{Do: "use no stripes"}) // which depend on the machine's speed
	j.must(connectOrder)
	settlesAt(4) // control connections, to and from ranks 0 and 1
	j.must(order{Do: "sum", N: 1})
	settlesAt(4)
	j.must(order{Do: "sum", N: 70_001})
	settlesAt(5)
	j.pass(3, 0)
	settlesAt(6)
	j.pass(0, 3)
	j.sums()
	settlesAt(6)
}

// Each of the descriptors that a rank needs is, in turn, the one too many.
func TestRunningOutOfDescriptors(t *testing.T) {
	for victim := range 3 {
		t.Run(fmt.Sprint(victim), func(t *testing.T) {
			j := startJob(t, "LCCL_HOST_ID=a", "LCCL_HOST_ID=a", "LCCL_HOST_ID=b")
			before := descriptorsOf(t, j[victim].Pid())
			for spare := 0; ; spare++ {
				require.Less(t, spare, 30)
				j[victim].limit(unix.RLIMIT_NOFILE, uint64(len(before)+spare))
				for _, p := range j {
					p.tell(connectOrder)
				}
				outcome := j[victim].hear()
				for _, p := range j.without(victim) {
					if outcome.Err != "" { // the victim may have had no way to tell it
						p.tell(order{Do: "give up"})
					}
					p.hear()
				}
				if outcome.Err == "" {
					outcome = j.do(order{Do: "sum", N: 70_001})[victim]
				}
				j.must(order{Do: "close"})
				require.Equal(t, before, descriptorsOf(t, j[victim].Pid()), "with %d to spare", spare)
				if outcome.Err == "" {
					require.Positive(t, spare)
					return
				}
				assert.Contains(t, outcome.Err, "too many open files", "with %d to spare", spare)
			}
		})
	}
}
