package libnccl_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/gpusim"
	"lccl/internal/poll"
	"lccl/internal/subprocess"
)

func TestDeclarationsAreNVIDIAs(t *testing.T) {
	gpusim.Need(t)
	header, err := os.ReadFile("api.h")
	require.NoError(t, err)
	var checks string
	for _, match := range regexp.MustCompile(`api([A-Z]\w+) =`).FindAllSubmatch(header, -1) {
		checks += fmt.Sprintf("SAME_CONSTANT(api%s, nccl%[1]s);", match[1])
	}
	require.Contains(t, checks, "ncclFloat8e5m2")
	gpusim.CheckABI(t, "testdata/abi.cpp", "-DCONSTANTS="+checks)
}

func TestTheRealLibraryHasEverySymbol(t *testing.T) {
	nvidia := gpusim.NVIDIA(t)
	if !subprocess.Alone(t, "LD_LIBRARY_PATH="+filepath.Join(nvidia, "lib")) {
		return
	}
	library, err := libnccl.Load()
	require.NoError(t, err)
	require.True(t, library.CanShrink)
	header, err := os.ReadFile(filepath.Join(nvidia, "include", "nccl.h"))
	require.NoError(t, err)
	require.Contains(t, string(header), fmt.Sprintf("#define NCCL_VERSION_CODE %d\n", library.Version))
}

func TestTheRealLibrarySaysWhatItHasReadOfGraphRegistration(t *testing.T) {
	nvidia := gpusim.NVIDIA(t)
	for setting, want := range map[string]bool{"": true, "0": false} {
		t.Run("Setting"+setting, func(t *testing.T) {
			if !subprocess.Alone(t, "LD_LIBRARY_PATH="+filepath.Join(nvidia, "lib"), "NCCL_GRAPH_REGISTER="+setting) {
				return
			}
			library, err := libnccl.Load()
			require.NoError(t, err)
			for range 2 {
				registers, err := library.RegistersGraphs()
				require.NoError(t, err)
				require.Equal(t, want, registers)
				t.Setenv("NCCL_GRAPH_REGISTER", map[bool]string{true: "0", false: "1"}[want]) // too late
			}
		})
	}
}

func TestLoadingIsTriedAgain(t *testing.T) {
	gpusim.Need(t)
	if !subprocess.Alone(t, "LD_LIBRARY_PATH=") {
		return
	}
	_, err := libnccl.Load()
	if err == nil {
		t.Skip("NCCL is installed on this machine")
	}
	require.ErrorIs(t, err, backends.ErrUnsupported)
	require.ErrorContains(t, err, "cannot load libnccl.so.2")
	gpusim.Load(t, gpusim.NCCL)
	library, err := libnccl.Load()
	require.NoError(t, err)
	require.Equal(t, "2.28.9", library.Version.String())
}

func TestAnOldLibraryIsRefused(t *testing.T) {
	gpusim.Need(t, gpusim.NCCL)
	if subprocess.Alone(t, "GPUSIM_NCCL_VERSION=22605") {
		_, err := libnccl.Load()
		require.ErrorIs(t, err, backends.ErrUnsupported)
		require.Regexp(t, `needs NCCL 2\.27\.0 or later, but .*libnccl\.so\.2 is 2\.26\.5`, err)
	}
}

// The rest show that the double would catch a backend that broke NCCL's rules.

// begin begins to connect a rank on each device, without blocking.
func begin(t *testing.T, size int, devices ...int) []*libnccl.Comm {
	gpusim.Need(t, gpusim.NCCL)
	_, err := libnccl.Load()
	require.NoError(t, err)
	t.Setenv("NCCL_COMM_BLOCKING", "0")
	config, err := libnccl.NewConfig(nil, 0)
	require.NoError(t, err)
	id, err := libnccl.NewUniqueID()
	require.NoError(t, err)
	var comms []*libnccl.Comm
	for rank, device := range devices {
		comm := libnccl.NewComm(config)
		t.Cleanup(comm.Abort)
		err := gpusim.Use(t, device).Do(func() error { return comm.Init(&id, rank, size) })
		require.ErrorIs(t, err, libnccl.ErrInProgress)
		comms = append(comms, comm)
	}
	return comms
}

func settle(t *testing.T, comm *libnccl.Comm) error {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	return poll.Until(ctx, func() (bool, error) {
		if err := comm.State(); !errors.Is(err, libnccl.ErrInProgress) {
			return true, err
		}
		return false, nil
	})
}

func TestTheDoubleRefusesACommunicatorThatIsInProgress(t *testing.T) {
	comm := begin(t, 2, 0)[0]
	var group libnccl.Group
	group.Reset(libnccl.Elements{Type: libnccl.Uint8, Size: 1})
	group.Add(libnccl.Send, gpusim.Use(t, 0).Alloc(1), 0, 1, 1)
	require.ErrorContains(t, comm.Launch(&group, 0, 0), "invalid argument")
	require.ErrorIs(t, comm.State(), libnccl.ErrInProgress)
}

func TestTheDoubleRefusesTwoRanksOnAGPU(t *testing.T) {
	for _, comm := range begin(t, 2, 1, 1) {
		require.ErrorContains(t, settle(t, comm), "Duplicate GPU")
	}
}

func TestTheDoubleBindsAGroupToItsThread(t *testing.T) {
	const invalidUsage = 5
	gpusim.Need(t, gpusim.NCCL)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.Zero(t, int32(gpusim.NCCL.Call("ncclGroupStart")))
	elsewhere := make(chan int32)
	go func() { elsewhere <- int32(gpusim.NCCL.Call("ncclGroupEnd")) }()
	require.EqualValues(t, invalidUsage, <-elsewhere)
	require.Zero(t, int32(gpusim.NCCL.Call("ncclGroupEnd")))
}
