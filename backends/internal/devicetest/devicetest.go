// Package devicetest runs the conformance suite of package backendtest on a backend for
// GPU memory, over the driver's double or on a real GPU. Only tests import it.
//
// The suite stays in the test's process, and its communicators pass each call on to
// a child process for each rank. There an operation's input arrives, and its output is
// taken away, in the order of its stream, so one that strays from that order fails.
package devicetest

import (
	"testing"

	"lccl/backends"
	"lccl/backends/backendtest"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

// Options describes the backend under test, and where its ranks are. There are at most 6.
type Options struct {
	// New returns the backend, without touching a GPU.
	New func() backends.DeviceBackend
	// Doubles are loaded, beside the driver's, in each rank's process.
	Doubles []gpusim.Double

	// Thresholds and Host are those of [backendtest.Options]. Host sets LCCL_HOST_ID.
	Thresholds []int
	Host       func(rank, size int) int

	// These are those of [backendtest.Device]. With OneWorld, each clique has new processes.
	Unsupported                func(op *backends.Op) bool
	OwnArithmetic              bool
	OneWorld                   bool
	Windows, RegisteredWindows bool
	Only                       []string

	// SharedGPU puts all ranks on GPU 0. Otherwise they are spread over as many as there are.
	SharedGPU bool
	// OneProcess puts all ranks in one process.
	OneProcess bool
	// Env returns more variables for a rank's process.
	Env func(rank int) []string
}

// Run checks a backend against the contract of package backends. A rank's process runs
// the calling test again, up to this call, so that test calls Run once and does little else.
func Run(t *testing.T, o Options) {
	if subprocess.Role() != "" {
		serve(t, o)
		return
	}
	gpusim.Env(t, o.Doubles...) // compiles them before any deadline runs
	pool := &pool{t: t, Options: o, store: "file://" + t.TempDir() + "/store", processes: map[seat]*process{}}
	t.Cleanup(func() { pool.stop(func(seat) bool { return true }) })
	backendtest.Run(t, backendtest.Options{
		New:        func() backends.Collectives { return &backend{Collectives: o.New(), pool: pool} },
		Thresholds: o.Thresholds, Host: o.Host,
		Device: &backendtest.Device{
			Unsupported: o.Unsupported, OwnArithmetic: o.OwnArithmetic, OneWorld: o.OneWorld, Only: o.Only,
			Windows: o.Windows, RegisteredWindows: o.RegisteredWindows,
		},
	})
}
