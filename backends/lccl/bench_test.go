package lccl

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// A trial is an operation among ranks, at a size where a threshold matters.
type trial struct {
	kind               backends.Kind // Send stands for a round trip
	ranks, hosts, size int
}

// BenchmarkTuning times each entry of the tuning table as it is, and at other values.
func BenchmarkTuning(b *testing.B) {
	const K, M = 1 << 10, 1 << 20
	for _, tc := range []struct {
		name   string
		entry  func(*tuning) *int
		others []int
		trial
	}{
		{"oneStep", func(t *tuning) *int { return &t.oneStep }, []int{0}, trial{backends.AllReduce, 2, 1, 2 * K}},
		{"oneStep", func(t *tuning) *int { return &t.oneStep }, []int{8 * K}, trial{backends.AllReduce, 2, 1, 8 * K}},
		{"minChunk", func(t *tuning) *int { return &t.minChunk }, []int{4 * K, 64 * K}, trial{backends.AllGather, 2, 1, 64 * K}},
		{"maxChunk", func(t *tuning) *int { return &t.maxChunk }, []int{32 * K, 512 * K}, trial{backends.AllToAll, 2, 1, M}},
		{"depth", func(t *tuning) *int { return &t.depth }, []int{1, 16}, trial{backends.Broadcast, 2, 1, M}},
		{"twoStepChunk", func(t *tuning) *int { return &t.twoStepChunk }, []int{16 * K, 128 * K}, trial{backends.AllReduce, 3, 1, 24 * M}},
		{"broadcastChunk", func(t *tuning) *int { return &t.broadcastChunk }, []int{64 * K}, trial{backends.Broadcast, 2, 1, M}},
		{"minBroadcast", func(t *tuning) *int { return &t.minBroadcast }, []int{16 * K}, trial{backends.Broadcast, 2, 1, 64 * K}},
		{"homeward", func(t *tuning) *int { return &t.homeward }, []int{1024 * M}, trial{backends.AllReduce, 2, 1, M}},
		{"slot", func(t *tuning) *int { return &t.slot }, []int{256 * K, 4 * M}, trial{backends.AllToAll, 16, 1, 4 * M}},
		{"uncached", func(t *tuning) *int { return &t.uncached }, []int{1024 * M}, trial{backends.AllToAll, 2, 1, 25 * M}},
		{"uncached", func(t *tuning) *int { return &t.uncached }, []int{0}, trial{backends.AllToAll, 2, 1, M}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{0}, trial{backends.AllReduce, 2, 1, 128 * K}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{1024 * M}, trial{backends.AllReduce, 2, 1, 512 * K}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{1024 * M}, trial{backends.AllReduce, 2, 1, 25 * M}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{1024 * M}, trial{backends.AllGather, 2, 1, 25 * M}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{1024 * M}, trial{backends.ReduceScatter, 2, 1, 25 * M}},
		{"direct", func(t *tuning) *int { return &t.direct }, []int{1024 * M}, trial{backends.Broadcast, 2, 1, 25 * M}},
		{"directChunk", func(t *tuning) *int { return &t.directChunk }, []int{64 * K, 4 * M}, trial{backends.AllReduce, 2, 1, 25 * M}},
		{"directWeave", func(t *tuning) *int { return &t.directWeave }, []int{4 * K, 1024 * M}, trial{backends.AllReduce, 2, 1, 25 * M}},
		{"helped", func(t *tuning) *int { return &t.helped }, []int{1024 * M}, trial{backends.AllToAll, 1, 1, 25 * M}},
		{"team", func(t *tuning) *int { return &t.team }, []int{4, 64}, trial{backends.Barrier, 32, 1, 0}},
		{"rings", func(t *tuning) *int { return &t.rings }, []int{M, 16 * M}, trial{backends.Send, 2, 1, M}},
		{"eager", func(t *tuning) *int { return &t.eager }, []int{0}, trial{backends.Send, 2, 1, 64 * K}},
		{"credit", func(t *tuning) *int { return &t.credit }, []int{128 * K}, trial{backends.Send, 2, 1, 64 * K}},
		{"frame", func(t *tuning) *int { return &t.frame }, []int{64 * K, 8 * M}, trial{backends.Send, 2, 2, 8 * M}},
		{"access", func(t *tuning) *int { return &t.access }, []int{32 * K, 512 * K}, trial{backends.Put, 2, 2, 8 * M}},
		{"cargo", func(t *tuning) *int { return &t.cargo }, []int{0}, trial{backends.AllReduce, 2, 2, 64 * K}},
		{"segment", func(t *tuning) *int { return &t.segment }, []int{256 * K, 4 * M}, trial{backends.AllReduce, 2, 2, 8 * M}},
		{"fold", func(t *tuning) *int { return &t.fold }, []int{64 * K}, trial{backends.AllReduce, 2, 2, 8 * M}},
	} {
		for _, value := range append([]int{*tc.entry(&defaultTuning)}, tc.others...) {
			changed := defaultTuning
			*tc.entry(&changed) = value
			b.Run(fmt.Sprintf("%s=%d/%v/bytes=%d", tc.name, value, tc.kind, tc.size), func(b *testing.B) {
				tc.run(b, &engine{tuning: &changed}, strings.HasPrefix(tc.name, "direct"))
			})
		}
	}
}

func (t trial) connect(b testing.TB, e *engine) []backends.Communicator {
	id, err := e.NewUniqueID()
	require.NoError(b, err)
	clique, meeting, ranks := backends.Clique{ID: id}, store.NewMemory(), make([]backends.LocalRank, t.ranks)
	for r := range ranks {
		ranks[r] = backends.LocalRank{Rank: r, Config: backends.Config{Store: meeting, Getenv: environment(r%t.hosts, nil)}}
		clique.Incarnations = append(clique.Incarnations, backends.Incarnation(1+r))
	}
	comms, err := e.NewCommunicators(context.Background(), clique, ranks)
	require.NoError(b, err)
	return comms
}

func (t trial) run(b *testing.B, e *engine, symmetric bool) {
	comms, programs := t.connect(b, e), make([][]backends.Op, t.ranks)
	var running sync.WaitGroup
	for rank, c := range comms {
		running.Go(func() {
			programs[rank] = t.program(b, c, symmetric)
		})
	}
	running.Wait()
	b.ResetTimer()
	for rank, c := range comms {
		running.Go(func() {
			for i := range b.N * len(programs[rank]) {
				op := &programs[rank][i%len(programs[rank])]
				op.Seq++
				execution, err := c.Start(op)
				for done := err != nil; !done; {
					done, err = execution.Advance(time.Second)
				}
				if err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
	b.StopTimer()
	for _, c := range comms {
		require.NoError(b, c.Close())
	}
}

// program makes a window on every rank, and returns c's operations, whose input may be in that.
func (t trial) program(b testing.TB, c backends.Communicator, symmetric bool) []backends.Op {
	window, err := c.(backends.Windower).NewWindow(b.Context(), backends.WindowSpec{DType: backends.Float32, Count: t.size / 4})
	require.NoError(b, err)
	b.Cleanup(window.Release)
	rank, ones := c.Rank(), func() backends.Buffer { return backends.Slice(slices.Repeat([]float32{1}, t.size/4)) }
	op := backends.Op{Kind: t.kind, DType: backends.Float32, In: ones()}
	if symmetric {
		op.In, _ = window.Memory(rank)
		op.In.Store(ones().Flat(), 0)
	}
	part := t.size / t.ranks
	switch op.Out = op.In; t.kind {
	case backends.AllReduce:
		op.Reduce = backends.Sum
	case backends.AllGather:
		op.In = op.Out.Section(rank*part, part)
	case backends.ReduceScatter:
		op.Reduce, op.Out = backends.Sum, op.In.Section(rank*part, part)
	case backends.AllToAll:
		op.Out = ones()
	case backends.Put:
		op.Peer, op.Out, op.Access = 1-rank, backends.Buffer{}, &backends.Access{Window: window}
		return []backends.Op{op, {Kind: backends.Quiet, Access: op.Access}}
	case backends.Send:
		trip := []backends.Op{
			{Kind: backends.Send, DType: op.DType, Peer: 1 - rank, In: op.In},
			{Kind: backends.Recv, DType: op.DType, Peer: 1 - rank, Out: ones()},
		}
		return []backends.Op{trip[rank], trip[1-rank]}
	default:
	}
	return []backends.Op{op}
}
