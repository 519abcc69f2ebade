package lccl

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/unavailable"
	"lccl/store"
)

var scales = []int{16, 64, 256}

// largeSum is a number of elements that is too many to ride along with the agreement.
const largeSum = 16_411

// eightToAHost connects size ranks.
func eightToAHost(t testing.TB, size int) []backends.Communicator {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if need := uint64(size * (size/8 + 24)); limit.Cur < need {
		t.Skipf("%d ranks in one process need %d descriptors, and the limit is %d", size, need, limit.Cur)
	}
	meeting := store.NewMemory()
	comms, errs := goroutineRanks(t, size, func(rank int) backends.Config {
		return backends.Config{Store: meeting, Getenv: environment(rank/8, nil)}
	})
	requireNone(t, errs)
	return comms
}

func TestManyHosts(t *testing.T) {
	unavailable.SkipIfQuick(t)
	for _, size := range scales {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			comms := eightToAHost(t, size)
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
				comms := eightToAHost(b, size)
				b.StopTimer()
				report := func(when string) {
					_, connected := socketsOf(b, os.Getpid())
					b.ReportMetric(float64(connected)/float64(size), "conns/rank-"+when)
					b.ReportMetric(float64(memoryInUse(b)-before)/1024/float64(size), "KiB/rank-"+when)
				}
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
