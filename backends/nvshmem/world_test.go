package nvshmem_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/nvshmem"
	"lccl/backends/nvshmem/internal/library"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

func TestNewOpensNothing(t *testing.T) {
	if subprocess.Role() == "" {
		child, err := subprocess.Rerun(t, "alone", gpusim.Env(t, doubles...))
		require.NoError(t, err)
		output, err := child.Wait(hang)
		require.NoError(t, err, output)
		return
	}
	defer nvshmem.New().Destroy()
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	require.NotRegexp(t, `libnvshmem|libcuda`, string(maps))
}

func TestDescription(t *testing.T) {
	gpusim.Need(t)
	const oneGPU = "GPUSIM_DEVICES=1"
	for name, c := range map[string]struct {
		env  func(rank int) []string
		want string
	}{
		"OwnGPUs":    {nil, "2 of 2 ranks mapped, 32 KiB of staging"},
		"WithoutMPS": {func(int) []string { return []string{oneGPU} }, "2 of 2 ranks mapped, 32 KiB of staging, sharing a GPU without MPS"},
		"WithMPS": {
			func(int) []string { return []string{oneGPU, "GPUSIM_NVSHMEM_MPS=1"} },
			"2 of 2 ranks mapped, 32 KiB of staging, sharing a GPU through MPS",
		},
		"TwoNodes": {func(rank int) []string { return onTwoNodes(2 * rank) }, "1 of 2 ranks mapped, 32 KiB of staging"},
	} {
		t.Run(name, func(t *testing.T) {
			job{size: 2, env: c.env}.run(t, func(r *rank) {
				g := r.connected("all")
				require.Equal(t, fmt.Sprintf("nvshmem 3.4.5, PE %d of 2, %s", r.me, c.want), g.String())
				g.checkSum(5)
			})
		})
	}
}

// The other ranks are then inside NVSHMEM's start, which never returns.
func TestAFailedStartIsAnErrorOnAllRanks(t *testing.T) {
	gpusim.Need(t)
	for stage, want := range map[string]string{"bootstrap": "nvshmemx_hostlib_init_attr returned 7", "gpu": "has status 1"} {
		t.Run(stage, func(t *testing.T) {
			job{size: 3, env: onlyOn(1, "GPUSIM_NVSHMEM_FAIL="+stage)}.run(t, func(r *rank) {
				err := r.group("first").Connect(r.ctx)
				requireFault(t, err, backends.ErrSystem, 1)
				require.ErrorContains(t, err, want)
				r.meet("failed")

				require.ErrorContains(t, r.group("second").Connect(r.ctx), "NVSHMEM cannot be used again in this process")
			})
		})
	}
}

func onlyOn(chosen int, variable string) func(int) []string {
	return func(rank int) []string {
		if rank == chosen {
			return []string{variable}
		}
		return nil
	}
}

func requireFault(t *testing.T, err, class error, ranks ...int) {
	t.Helper()
	require.ErrorIs(t, err, class)
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	require.Equal(t, ranks, fault.Ranks, "%v", err)
}

func TestRanksThatDifferInTheReserveAreRefused(t *testing.T) {
	job{size: 2, env: onlyOn(1, "LCCL_NVSHMEM_RESERVE_MB=2")}.run(t, func(r *rank) {
		assert.ErrorContains(t, r.group("all").Connect(r.ctx), "rank 1 has LCCL_NVSHMEM_RESERVE_MB=2, but rank 0 has 1")
	})
}

func TestRanksInOneProcessAreRefused(t *testing.T) {
	gpusim.Load(t, doubles...)
	backend := nvshmem.New()
	defer backend.Destroy()
	id, err := backend.NewUniqueID()
	require.NoError(t, err)
	comms, err := backend.NewCommunicators(t.Context(), backends.Clique{ID: id, Incarnations: []backends.Incarnation{1, 1}},
		[]backends.LocalRank{{Rank: 0}, {Rank: 1}})
	require.NoError(t, err)
	var ranks sync.WaitGroup
	for _, comm := range comms {
		defer comm.Close()
		ranks.Go(func() {
			assert.ErrorContains(t, comm.(backends.DeviceCommunicator).Connect(t.Context()), "rank 0 and rank 1 are in one")
		})
	}
	ranks.Wait()
}

// startAsTorchWould starts NVSHMEM behind the backend's back, with the PEs in reverse order.
func (r *rank) startAsTorchWould() {
	r.Setenv("NVSHMEM_DISABLE_NVLS", "1") // The ranks may share a GPU, and then NVSHMEM cannot start with it.
	lib, err := library.Open()
	require.NoError(r.T, err)
	var id library.ID
	if r.me == r.size-1 {
		id, err = lib.NewID()
		require.NoError(r.T, err)
	}
	ids, err := gpu.Share(r.ctx, r.host, id)
	require.NoError(r.T, err)
	require.NoError(r.T, lib.Start(r.ctx, r.Device, ids[r.size-1], r.size-1-r.me, r.size))
	_, err = lib.Alloc(r.ctx, r.Device, 12345)
	require.NoError(r.T, err)
}

func TestAWorldThatOtherCodeStartedIsShared(t *testing.T) {
	job{size: 3}.run(t, func(r *rank) {
		r.startAsTorchWould()
		if r.me < 2 {
			require.ErrorContains(t, r.group("too soon", 0, 1).Connect(r.ctx), "a world of 3 PEs, and this group has 2 ranks")
		}
		r.meet("refused")
		g := r.connected("all")
		require.Regexp(t, fmt.Sprintf("PE %d of 3.*in a world that other code started", 2-r.me), g.String())
		g.checkSum(2000)
		g.checkRing(100)

		r.Must(func() error {
			gpusim.NVSHMEM.Call("nvshmemx_hostlib_finalize")
			return nil
		})
		g.checkRing(100)
	})
}

func TestASubgroupThatIsFirstBecomesTheWorld(t *testing.T) {
	job{size: 3}.run(t, func(r *rank) {
		var pair *group
		if r.me < 2 {
			pair = r.connected("pair", 0, 1)
		}
		assert.ErrorContains(t, r.group("all").Connect(r.ctx), "rank 0 and rank 2 are not in the same world")
		if pair != nil {
			pair.checkSum(10)
		}
	})
}

// The reserve holds 32 groups, and a subgroup cannot add to it.
func TestSubgroupsGiveBackTheirStaging(t *testing.T) {
	job{size: 3, env: onTwoNodes}.run(t, func(r *rank) {
		all := r.connected("all")
		for i := range 60 {
			if members := [][]int{{2, 0}, {0, 1}, {1, 2}}[i%3]; slices.Contains(members, r.me) {
				g := r.connected(fmt.Sprint(i), members...)
				g.checkSum(10 + i)
				g.close()
			}
		}
		all.checkSum(10)
	})
}

func TestGroupsMayConnectAtOnce(t *testing.T) {
	job{size: 3}.run(t, func(r *rank) {
		groups := []*group{r.group("a"), r.group("b", 2, 1, 0), r.group("c")}
		var connecting sync.WaitGroup
		for i := range groups {
			connecting.Go(func() { assert.NoError(t, groups[(i+r.me)%len(groups)].Connect(r.ctx)) })
		}
		connecting.Wait()
		for _, g := range groups {
			g.checkSum(1000)
		}
	})
}

func TestADeadPeerReleasesTheStream(t *testing.T) {
	t.Parallel()
	// A collective of many pieces is still being launched when the peer dies.
	for name, count := range map[string]int{"Short": 10, "Long": many} {
		t.Run(name, func(t *testing.T) {
			job{size: 3, killed: 1}.run(t, func(r *rank) {
				g := r.connected("all")
				g.checkSum(10)
				if r.me == 1 {
					r.meet("waiting")
					require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
					time.Sleep(hang)
				}
				op, _ := g.sum(count)
				e, err := g.start(op)
				require.NoError(t, err)
				_, err = e.Launch(20 * time.Millisecond)
				require.NoError(t, err)
				r.meet("waiting")

				requireFault(t, finish(e), backends.ErrPeerLost, 1)
				r.Must(r.stream.Synchronize)
				require.Equal(t, ramp(count, -1, 0), r.values(op.Out), "a failed sum must not look like one")
				requireFault(t, g.try(op), backends.ErrPeerLost, 1)

				shrunk, err := g.DeviceCommunicator.(backends.Shrinker).Shrink(r.ctx, nil, hang)
				require.NoError(t, err)
				defer shrunk.Communicator.Close()
				(&group{DeviceCommunicator: shrunk.Communicator.(backends.DeviceCommunicator), r: r}).checkSum(2000)
			})
		})
	}
}

func TestAFailureAcrossNodesEndsTheWorld(t *testing.T) {
	gpusim.Need(t)
	job{size: 3, env: onTwoNodes}.run(t, func(r *rank) {
		first := r.connected("first")
		r.meet("connected")
		first.Abort(context.Canceled)
		require.ErrorContains(t, r.group("second").Connect(r.ctx), "NVSHMEM cannot be used again in this process")
	})
}
