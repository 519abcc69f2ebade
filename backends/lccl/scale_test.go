package lccl

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/unavailable"
	"lccl/store"
)

// A countingStore counts one rank's round trips. Those for an excuse, which only a slow start has, are apart.
type countingStore struct {
	store             store.Store
	trips, forExcuses *int
}

func (c countingStore) tripFor(key string) store.Store {
	if !strings.Contains(key, "/excuse/") {
		return c.trip()
	}
	*c.forExcuses++
	return c.store
}

func (c countingStore) trip() store.Store {
	*c.trips++
	return c.store
}

func (c countingStore) Set(ctx context.Context, key string, value []byte) error {
	return c.tripFor(key).Set(ctx, key, value)
}

func (c countingStore) Get(ctx context.Context, key string) ([]byte, error) {
	return c.trip().Get(ctx, key)
}

func (c countingStore) Wait(ctx context.Context, keys ...string) error {
	return c.trip().Wait(ctx, keys...)
}

func (c countingStore) Check(ctx context.Context, keys ...string) (bool, error) {
	return c.trip().Check(ctx, keys...)
}

func (c countingStore) Add(ctx context.Context, key string, delta int64) (int64, error) {
	return c.trip().Add(ctx, key, delta)
}

func (c countingStore) CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, bool, error) {
	return c.trip().CompareAndSet(ctx, key, expected, desired)
}

func (c countingStore) Delete(ctx context.Context, key string) (bool, error) {
	return c.tripFor(key).Delete(ctx, key)
}

var scales = []int{16, 64, 256}

// largeSum is a number of elements that is too many to ride along with the agreement.
const largeSum = 16_411

// eightToAHost connects size ranks, and returns the most store round trips that any made.
func eightToAHost(t testing.TB, size int) (_ []backends.Communicator, mostTrips int) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if need := uint64(size * (size/8 + 24)); limit.Cur < need {
		t.Skipf("%d ranks in one process need %d descriptors, and the limit is %d", size, need, limit.Cur)
	}
	meeting, trips, forExcuses := store.NewMemory(), make([]int, size), make([]int, size)
	comms, errs := goroutineRanks(t, size, func(rank int) backends.Config {
		return backends.Config{Store: countingStore{meeting, &trips[rank], &forExcuses[rank]}, Getenv: environment(rank/8, nil)}
	})
	requireNone(t, errs)
	const setAndDelete = 2
	assert.LessOrEqual(t, slices.Max(forExcuses), setAndDelete)
	return comms, slices.Max(trips)
}

func TestManyHosts(t *testing.T) {
	unavailable.SkipIfQuick(t)
	fewest := 0
	for _, size := range scales {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			comms, trips := eightToAHost(t, size)
			if fewest == 0 {
				fewest = trips
			}
			// With 16 ranks, none has both a parent and all eight children in the store's tree.
			const oneReadPerTopic = 3
			assert.LessOrEqual(t, trips, fewest+oneReadPerTopic)
			requireSum(t, comms, 1, 3)
			requireSum(t, comms, 2, largeSum)
		})
	}
}

// memoryInUse returns the bytes of Go's live heap and stacks, and of the shared memory that has pages.
func memoryInUse(t testing.TB) int {
	total := liveHeap()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	blocks := map[uint64]int{} // by inode, as several descriptors may lead to one file
	for _, entry := range entries {
		var stat unix.Stat_t
		path := "/proc/self/fd/" + entry.Name()
		if target, _ := os.Readlink(path); strings.Contains(target, "memfd:lccl") && unix.Stat(path, &stat) == nil {
			blocks[stat.Ino] = int(stat.Blocks)
		}
	}
	for _, n := range blocks {
		total += 512 * n
	}
	return total + int(stats.StackInuse)
}

// BenchmarkStartUp times the connecting of all ranks, and reports what each then holds.
func BenchmarkStartUp(b *testing.B) {
	for _, size := range scales {
		b.Run(fmt.Sprint("ranks=", size), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				before := memoryInUse(b)
				b.StartTimer()
				comms, trips := eightToAHost(b, size)
				b.StopTimer()
				report := func(when string) {
					_, connected := socketsOf(b, os.Getpid())
					b.ReportMetric(float64(connected)/float64(size), "conns/rank-"+when)
					b.ReportMetric(float64(memoryInUse(b)-before)/1024/float64(size), "KiB/rank-"+when)
				}
				b.ReportMetric(float64(trips), "most-store-trips")
				report("started")
				requireSum(b, comms, 1, 1<<17)
				report("reduced")
				closeRanks(comms)
				clear(comms)
				b.StartTimer()
			}
		})
	}
}
