package lccl

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/membership/consensus"
	"lccl/store"
)

// eachPlacementOfThree runs test on three ranks that have one, two and three hosts.
func eachPlacementOfThree(t *testing.T, test func(t *testing.T, old []*communicator)) {
	var tests sync.WaitGroup
	for _, hosts := range []int{1, 2, 3} {
		tests.Go(func() {
			t.Run(fmt.Sprint(hosts, " hosts"), func(t *testing.T) {
				meeting := store.NewMemory()
				comms, errs := goroutineRanks(t, 3, func(rank int) backends.Config {
					return backends.Config{Store: meeting, Getenv: environment(rank%hosts, nil)}
				})
				requireNone(t, errs)
				var old []*communicator
				for _, c := range comms {
					old = append(old, c.(*communicator))
				}
				test(t, old)
			})
		})
	}
	tests.Wait()
}

// shrinkAndClose has the ranks that come go on without the others, for which they wait the least time.
func shrinkAndClose(t *testing.T, come ...*communicator) []*communicator {
	next := make([]*communicator, len(come))
	requireNone(t, atOnce(len(come), func(i int) error {
		shrunk, err := come[i].Shrink(t.Context(), nil, 0)
		if err == nil {
			next[i] = shrunk.Communicator.(*communicator)
			t.Cleanup(func() { _ = next[i].Close() })
		}
		return errors.Join(err, come[i].Close())
	}))
	return next
}

// prepare has members build a successor, as they do for a leader that has yet to give its verdict.
func prepare(t *testing.T, old []*communicator, built []candidates, members ...int) consensus.Proposal {
	proposal := consensus.Proposal{Nonce: rand.Text(), Members: members, Missing: len(members) < len(old)}
	var barrier sync.WaitGroup
	barrier.Add(len(members))
	requireNone(t, atOnce(len(members), func(i int) error {
		next, err := old[members[i]].buildSuccessor(t.Context(), proposal, func() error {
			barrier.Done()
			barrier.Wait()
			return nil
		})
		if err == nil {
			built[members[i]][proposal.Nonce] = next
			t.Cleanup(func() { _ = next.Close() })
		}
		return err
	}))
	return proposal
}

func assertLeftOut(t *testing.T, c *communicator) {
	t.Helper()
	shrunk, err := c.Shrink(t.Context(), nil, 0)
	if !assert.ErrorContains(t, err, fmt.Sprint("gone on without rank ", c.rank), "it got %v", shrunk.Members) && err == nil {
		_ = shrunk.Communicator.Close()
	}
}

func TestALatecomerIsLeftOutAfterTheOthersHaveEnded(t *testing.T) {
	eachPlacementOfThree(t, func(t *testing.T, old []*communicator) {
		for _, c := range shrinkAndClose(t, old[1:]...) {
			require.NoError(t, c.Close())
		}
		assertLeftOut(t, old[0])
	})
}

func TestAMemberThatMissedItsVerdictIsLeftOutOfTheNext(t *testing.T) {
	eachPlacementOfThree(t, func(t *testing.T, old []*communicator) {
		built := []candidates{{}, {}, {}}
		all := prepare(t, old, built, 0, 1, 2)
		var (
			heard           []*communicator
			shrinkListeners []*consensus.Listener
		)
		for _, c := range old[1:] {
			heard, shrinkListeners = append(heard, c.handOver(all, built[c.rank])), append(shrinkListeners, c.succession.shrinkListeners[0])
			require.NoError(t, c.Close())
		}
		for i, c := range shrinkAndClose(t, heard...) {
			assert.True(t, slices.Contains(c.succession.shrinkListeners, shrinkListeners[i]),
				"a rank that was cut off, and so missed the mark too, has nobody to ask")
		}
		assertLeftOut(t, old[0])
	})
}

func TestAVerdictThatTheOthersDroppedIsADeadEnd(t *testing.T) {
	for _, othersEnd := range []bool{false, true} {
		eachPlacementOfThree(t, func(t *testing.T, old []*communicator) {
			built := []candidates{{}, {}, {}}
			stale := old[0].handOver(prepare(t, old, built, 0, 1, 2), built[0])
			rest := prepare(t, old, built, 1, 2)
			for _, c := range old[1:] {
				next := c.handOver(rest, built[c.rank])
				if built[c.rank].close(); othersEnd {
					require.NoError(t, next.Close())
				}
			}
			assertLeftOut(t, stale)
		})
	}
}
