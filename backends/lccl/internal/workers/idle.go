package workers

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"sync"
)

// Quota returns how many cores' worth of time this process's container may use.
var Quota = sync.OnceValue(func() int {
	read := func(name string) string {
		text, _ := os.ReadFile("/sys/fs/cgroup/" + name) // with no file, there is no limit
		return string(bytes.TrimSpace(text))
	}
	if limit := read("cpu.max"); limit != "" {
		return parseQuota(limit)
	}
	return parseQuota(read("cpu/cpu.cfs_quota_us") + " " + read("cpu/cpu.cfs_period_us"))
})

// parseQuota reads a quota and its period. No limit is "max", or -1.
func parseQuota(text string) int {
	var quota, period int
	if _, err := fmt.Sscan(text, &quota, &period); err != nil || quota <= 0 || period <= 0 {
		return math.MaxInt
	}
	return quota / period
}

// Busy returns how many of the machine's threads are running, or waiting to. If that is not known, all are.
func Busy() int {
	text, _ := os.ReadFile("/proc/loadavg")
	return parseBusy(string(text))
}

func parseBusy(text string) (running int) {
	var average float64
	if _, err := fmt.Sscanf(text, "%f %f %f %d/", &average, &average, &average, &running); err != nil || running < 1 {
		return math.MaxInt32
	}
	return running
}
