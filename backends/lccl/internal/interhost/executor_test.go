package interhost

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/intrahost"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/transport/sim"
	"lccl/backends/lccl/internal/tuning"
)

// onSim runs body on size ranks, each alone on its host.
func onSim(t *testing.T, network *sim.Network, size int, body func(e *Executor)) {
	table, placement := tuning.Default, topology.Apart(size)
	table.Small, table.Segment, table.Fold, table.MinChunk = 128, 1024, 80, 32
	var running sync.WaitGroup
	for rank := range size {
		bus, err := shm.Solo(table.Geometry(1))
		require.NoError(t, err)
		health := membership.NewHealth(placement, rank, bus)
		health.Announce, health.Stop = func([]byte) {}, func(error) {}
		e := New(Config{
			Rank: rank, Placement: placement, Tuning: &table, Health: health, Endpoint: network.Endpoint(rank),
			Host:     intrahost.New(intrahost.Config{Bus: bus, Health: health, Tuning: &table, Placement: placement, Rank: rank}),
			Progress: membership.NewProgress(rank, size, func(context.Context, int) ([]byte, error) { return nil, errors.ErrUnsupported }),
		})
		running.Go(func() {
			defer bus.Close()
			defer e.Close()
			body(e)
		})
	}
	running.Wait()
}

func allReduce(e *Executor, data []float32) (err error) {
	op := &backends.Op{Kind: backends.AllReduce, DType: backends.Float32, Reduce: backends.Sum, Seq: 1, In: backends.Slice(data), Out: backends.Slice(data)}
	terms, _ := fingerprint.Of(op)
	e.Begin(op, terms)
	for done := false; !done; {
		done, err = e.Advance(time.Second)
	}
	return err
}

func TestBitsDoNotDependOnTheNetwork(t *testing.T) {
	for seed := range uint64(40) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			size, count := 2+random.IntN(5), random.IntN([]int{8, 1500}[seed%2])
			inputs, want := make([][]float32, size), make([]float32, count)
			for rank := range inputs {
				for i := range want {
					inputs[rank] = append(inputs[rank], float32(random.NormFloat64()*random.ExpFloat64()))
					want[i] += inputs[rank][i]
				}
			}
			network := sim.New(size, sim.Options{Seed: seed, MaxDelay: 50 * time.Millisecond, BytesPerSecond: 1 << 16, Window: 1 + random.IntN(500)})
			time.AfterFunc(time.Duration(random.IntN(100))*time.Millisecond, func() { network.Cut(0, 1, true) })
			defer time.AfterFunc(time.Minute, func() { network.Cut(0, 1, false) }).Stop()
			onSim(t, network, size, func(e *Executor) {
				assert.NoError(t, allReduce(e, inputs[e.Rank]))
				assert.Equal(t, want, append([]float32{}, inputs[e.Rank]...), "seed %d", seed)
			})
		})
	}
}

func TestARankThatLeavesIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := sim.New(2, sim.Options{BytesPerSecond: 1 << 20, Window: 1 << 10})
		onSim(t, network, 2, func(e *Executor) {
			if e.Rank == 1 {
				time.Sleep(time.Hour)
				network.Leave(1)
				return
			}
			assert.EqualError(t, allReduce(e, []float32{1}), "peer lost: rank 1 exited or destroyed the group before it finished all_reduce #1")
		})
	})
}
