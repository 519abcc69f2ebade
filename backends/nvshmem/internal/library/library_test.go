package library_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/nvshmem/internal/library"
	"lccl/internal/gpusim"
	"lccl/internal/subprocess"
)

func TestDeclarationsAreNVIDIAs(t *testing.T) { gpusim.CheckABI(t, "testdata/abi.cpp") }

// NVIDIA's library gets as far as its bootstrap, which reads the structs. It cannot use the driver's double.
func TestNVIDIAsLibraryHasTheSymbolsAndFailsWithoutExiting(t *testing.T) {
	gpusim.Need(t)
	if !subprocess.Alone(t, "LD_LIBRARY_PATH="+filepath.Join(gpusim.NVIDIA(t), "lib"), "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=lo") {
		return
	}
	lib, err := library.Open()
	require.NoError(t, err)
	require.Regexp(t, `^3\.\d+\.\d+$`, lib.Version)
	require.Empty(t, lib.Lacks)
	state, err := lib.State()
	require.NoError(t, err)
	require.Equal(t, library.State{Status: library.Unstarted}, state)

	id, err := lib.NewID()
	require.NoError(t, err)
	device := gpusim.Use(t, 0).Device
	require.ErrorIs(t, lib.Start(t.Context(), device, id, 0, 1), backends.ErrSystem)
	const bootstrapped = 1
	require.EqualValues(t, bootstrapped, int32(gpusim.NVSHMEM.Call("nvshmemx_init_status")))

	_, err = lib.Alloc(t.Context(), device, 1024)
	require.ErrorContains(t, err, "NVSHMEM cannot be used again")
}

func TestAStartThatAPEMissesTimesOut(t *testing.T) {
	gpusim.Need(t, gpusim.NVSHMEM)
	if !subprocess.Alone(t) {
		return
	}
	lib, err := library.Open()
	require.NoError(t, err)
	id, err := lib.NewID()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, lib.Start(ctx, gpusim.Use(t, 0).Device, id, 0, 2), backends.ErrTimeout)
	_, err = lib.State()
	require.ErrorContains(t, err, "waited for NVSHMEM to start")
}

// Otherwise the other tests would not show that the backend avoids such calls.
func TestTheDoubleExitsOnACallBeforeTheStart(t *testing.T) {
	gpusim.Need(t, gpusim.NVSHMEM)
	if subprocess.Role() != "" {
		gpusim.NVSHMEM.Call("nvshmem_malloc", 8)
		return
	}
	child, err := subprocess.Rerun(t, "alone", nil)
	require.NoError(t, err)
	output, err := child.Wait(time.Minute)
	require.EqualError(t, err, "exit status 255")
	require.Contains(t, output, "a call before the start")
}

func TestALibraryThatLacksASymbolIsRefused(t *testing.T) {
	gpusim.Need(t)
	driver, err := gpusim.Driver.Build()
	require.NoError(t, err)
	other, err := os.ReadFile(driver)
	require.NoError(t, err)
	directory := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(directory, gpusim.NVSHMEM.Soname), other, 0o600))
	if subprocess.Alone(t, "LD_LIBRARY_PATH="+directory) {
		_, err := library.Open()
		require.ErrorIs(t, err, backends.ErrUnsupported)
		require.ErrorContains(t, err, "it lacks nvshmemx_")
	}
}
