package lccl

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// goroutineRanks connects size ranks in this process, each on its own, and closes them when the test ends.
func goroutineRanks(t testing.TB, size int, config func(rank int) backends.Config) ([]backends.Communicator, []error) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patienceOfTests)
	defer cancel()
	clique := backends.Clique{ID: make([]byte, idSize), Incarnations: make([]backends.Incarnation, size)}
	_, _ = rand.Read(clique.ID)
	comms := make([]backends.Communicator, size)
	errs := atOnce(size, func(rank int) error {
		made, err := New().NewCommunicators(ctx, clique, []backends.LocalRank{{Rank: rank, Config: config(rank)}})
		if err == nil {
			comms[rank] = made[0]
		}
		return err
	})
	t.Cleanup(func() { closeRanks(comms) })
	return comms, errs
}

func closeRanks(comms []backends.Communicator) {
	for _, c := range comms {
		if c != nil {
			_ = c.Close()
		}
	}
}

func atOnce(size int, f func(rank int) error) []error {
	errs := make([]error, size)
	var running sync.WaitGroup
	for rank := range size {
		running.Go(func() { errs[rank] = f(rank) })
	}
	running.Wait()
	return errs
}

func requireNone(t testing.TB, errs []error) {
	t.Helper()
	for rank, err := range errs {
		require.NoError(t, err, "rank %d", rank)
	}
}

func requireSum(t testing.TB, comms []backends.Communicator, seq uint64, n int) {
	t.Helper()
	requireNone(t, atOnce(len(comms), func(rank int) error { return sumOf(comms[rank], seq, n) }))
}

// twoRanks connects ranks with the settings given, on one host or two.
func twoRanks(t *testing.T, hosts int, envs ...map[string]string) ([]backends.Communicator, []error) {
	meeting := store.NewMemory()
	return goroutineRanks(t, 2, func(rank int) backends.Config {
		return backends.Config{Store: meeting, Getenv: environment(rank%hosts, envs[rank])}
	})
}

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestAnotherSecretIsRefused(t *testing.T) {
	for _, hosts := range []int{1, 2} {
		_, errs := twoRanks(t, hosts, map[string]string{"LCCL_SECRET": "one"}, map[string]string{"LCCL_SECRET": "two"})
		require.ErrorIs(t, errs[0], backends.ErrPeerLost)
		require.ErrorIs(t, errs[1], backends.ErrPeerLost)
		assert.ErrorContains(t, errs[0], "LCCL_SECRET")
		assert.ErrorContains(t, errs[1], "LCCL_SECRET")
	}
}

func TestSettingsMustBeAlike(t *testing.T) {
	for name, value := range map[string]string{"LCCL_TLS": "1", "LCCL_TRANSPORT": "tcp"} {
		_, errs := twoRanks(t, 2, nil, map[string]string{name: value})
		for _, err := range errs {
			assert.ErrorIs(t, err, backends.ErrMismatch)
			assert.Regexp(t, "rank 1 has .*"+name, err)
		}
	}
}

func TestInvalidSettings(t *testing.T) {
	for _, name := range []string{"LCCL_TLS", "LCCL_TRANSPORT", "LCCL_DEBUG", "LCCL_SOCKET_IFNAME", "LCCL_HEARTBEAT_TIMEOUT"} {
		env := map[string]string{name: "maybe"}
		_, errs := twoRanks(t, 2, env, env)
		for _, err := range errs {
			assert.ErrorIs(t, err, backends.ErrInvalid)
			assert.ErrorContains(t, err, name+` is "maybe"`)
		}
	}
}

func TestNoOneWaitsForARankWithAnInvalidSetting(t *testing.T) {
	_, errs := twoRanks(t, 2, nil, map[string]string{"LCCL_HEARTBEAT_TIMEOUT": "1"})
	assert.ErrorIs(t, errs[0], backends.ErrPeerLost)
	assert.ErrorContains(t, errs[0], `rank 1 cannot start: invalid argument: LCCL_HEARTBEAT_TIMEOUT is "1"`)
	assert.ErrorIs(t, errs[1], backends.ErrInvalid)
}

func TestJobGoesOnAmongStrangers(t *testing.T) {
	comms, errs := twoRanks(t, 2, nil, nil)
	requireNone(t, errs)
	before := liveHeap()
	var last net.Conn
	for i := range 600 {
		conn, err := net.Dial("tcp", comms[i%2].(*communicator).network.Addresses()[0].String())
		require.NoError(t, err)
		defer conn.Close()
		last = conn
	}
	require.NoError(t, last.SetDeadline(time.Now().Add(patienceOfTests)))
	_, _ = last.Write(bytes.Repeat([]byte{255}, 1<<20)) // is cut short
	_, err := io.Copy(io.Discard, last)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Less(t, liveHeap()-before, 8<<20)

	requireSum(t, comms, 1, 70_001)
	requireNone(t, atOnce(2, func(rank int) error { // on a connection that is still to be made
		kind := []backends.Kind{backends.Send, backends.Recv}[rank]
		return finishOp(comms[rank].Start(messageOp(kind, 1-rank, []byte{1})))
	}))
}

func TestUnmatchedSendsAreHeldBack(t *testing.T) {
	const count, size = 1024, 32 << 10
	for _, hosts := range []int{1, 2} {
		comms, errs := twoRanks(t, hosts, nil, nil)
		requireNone(t, errs)
		payload, before := bytes.Repeat([]byte{9}, size), liveHeap()
		var sends []backends.Execution
		for range count {
			send, err := comms[0].Start(messageOp(backends.Send, 1, payload))
			require.NoError(t, err)
			sends = append(sends, send)
		}
		// To get to a later message, the receiver has to read past all of those.
		requireNone(t, atOnce(2, func(rank int) error {
			op := messageOp([]backends.Kind{backends.Send, backends.Recv}[rank], 1-rank, []byte{1})
			op.Tag = 1
			return finishOp(comms[rank].Start(op))
		}))
		assert.Less(t, liveHeap()-before, count*size/8)

		requireNone(t, atOnce(2, func(rank int) (err error) {
			for i := 0; i < count && err == nil; i++ {
				if rank == 0 {
					err = finishOp(sends[i], nil)
					continue
				}
				got := make([]byte, size)
				err = finishOp(comms[1].Start(messageOp(backends.Recv, 0, got)))
				assert.True(t, bytes.Equal(payload, got))
			}
			return err
		}))
	}
}

func TestAMessageBlamesTheRankThatHoldsUpItsPeer(t *testing.T) {
	j := startJob(t, "LCCL_HOST_ID=a", "LCCL_HOST_ID=a", "LCCL_HOST_ID=b")
	j.must(connectOrder)
	j[0].must(order{Do: "begin a sum", N: 1})
	j[2].must(order{Do: "begin a receive", N: 0})
	r := j[2].must(order{Do: "call the roll"})
	assert.Equal(t, []int{1}, r.Ranks)
	assert.Contains(t, r.Text, "rank 0 to send a message with tag 0 (it is in all_reduce #1, waiting for rank 1 (no")
}
