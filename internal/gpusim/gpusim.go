// Package gpusim runs tests of GPU code on doubles of NVIDIA's libraries. Only tests import it.
//
// With LCCL_TEST_GPU=real it loads no double and needs no source tree, so the same test
// binaries run on a real GPU. The driver's double and its settings are in testdata/sim.h.
package gpusim

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <stdlib.h>
//
// static const char *load(const char *path) { return dlopen(path, RTLD_NOW) ? NULL : dlerror(); }
import "C"

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"lccl/internal/unavailable"
)

// A Double is a shared library that stands in for one of NVIDIA's.
type Double struct {
	// Soname is the name by which the product opens it.
	Soname string
	// Source is its one C++ file, from the module's root. That may include others,
	// by their paths from itself or from the root, and may call the driver's double.
	Source string
}

// The doubles.
var (
	Driver = Double{"libcuda.so.1", "internal/gpusim/testdata/libcuda.cpp"}
	// Kernels has lccl's kernels, compiled for the CPU, for the driver's double to launch.
	Kernels = Double{"libsimkernels.so", "backends/internal/ptx/testdata/on_cpu.cpp"}
	NCCL    = Double{"libnccl.so.2", "backends/nccl/testdata/libnccl.cpp"}
	NVML    = Double{"libnvidia-ml.so.1", "internal/nvml/testdata/libnvidia-ml.cpp"}
	NVSHMEM = Double{"libnvshmem_host.so.3", "backends/nvshmem/testdata/libnvshmem.cpp"}
)

// Real reports whether the tests are to run on a real GPU.
func Real() bool { return os.Getenv("LCCL_TEST_GPU") == "real" }

var loaded = struct {
	sync.Mutex
	paths map[Double]string
}{paths: map[Double]string{}}

// Open builds and loads the driver's double and the given ones, for as long as the
// process lives, so that the product finds them. On a real GPU it loads nothing.
func Open(doubles ...Double) error {
	if Real() {
		return nil
	}
	loaded.Lock()
	defer loaded.Unlock()
	for _, d := range append([]Double{Driver}, doubles...) {
		if loaded.paths[d] != "" {
			continue
		}
		path, err := d.Build()
		if err != nil {
			return err
		}
		if err := dlopen(path); err != nil {
			return err
		}
		loaded.paths[d] = path
	}
	return nil
}

func dlopen(path string) error {
	runtime.LockOSThread() // The error's text belongs to the thread.
	defer runtime.UnlockOSThread()
	text := C.CString(path)
	defer C.free(unsafe.Pointer(text))
	if problem := C.load(text); problem != nil {
		return fmt.Errorf("loading a double: %s", C.GoString(problem))
	}
	return nil
}

// Load is [Open] for a test.
func Load(t testing.TB, doubles ...Double) {
	t.Helper()
	unavailable.SkipIfQuick(t)
	if err := Open(doubles...); err != nil {
		t.Fatal(err)
	}
}

// Need is [Load] for a test that only doubles can serve. It skips on a real GPU.
func Need(t testing.TB, doubles ...Double) {
	t.Helper()
	if Real() {
		t.Skip("this test needs the driver's double")
	}
	Load(t, doubles...)
}

// Env returns the variables with which a child process finds the driver's double and
// the given ones, without loading them itself. On a real GPU there are none.
func Env(t testing.TB, doubles ...Double) []string {
	t.Helper()
	if Real() {
		return nil
	}
	if slices.Contains(doubles, NCCL) { // lccl puts a kernel of its own after each of NCCL's
		doubles = append([]Double{Kernels}, doubles...)
	}
	var directories []string
	for _, d := range append([]Double{Driver}, doubles...) {
		path, err := d.Build()
		if err != nil {
			t.Fatal(err)
		}
		directories = append(directories, filepath.Dir(path))
	}
	return []string{"LD_LIBRARY_PATH=" + strings.Join(directories, ":")}
}

// NVIDIA returns the directory that build/nvidia.sh makes, with NVIDIA's own
// include/, lib/ and bin/. Without it the test is skipped, or in CI fails.
func NVIDIA(t testing.TB) string {
	t.Helper()
	directory := os.Getenv("LCCL_TEST_NVIDIA")
	if directory == "" {
		top, _ := root()
		directory = filepath.Join(top, "out", "nvidia")
	}
	if _, err := os.Stat(filepath.Join(directory, "include", "cuda.h")); err != nil {
		unavailable.Skipf(t, "this test needs NVIDIA's files, which `make nvidia` fetches: %v", err)
	}
	return directory
}

// CheckABI compiles a C++ file of static assertions with NVIDIA's headers. The file
// includes "internal/gpusim/testdata/same_abi.h". It skips on a real GPU, which has no source tree.
func CheckABI(t testing.TB, source string, flags ...string) {
	t.Helper()
	if Real() {
		t.Skip("this test needs the source tree")
	}
	top, err := root()
	if err != nil {
		t.Fatal(err)
	}
	// Reading the sources also tells go test that its cached result depends on them.
	if err := hashSources(sha256.New(), top, source, map[string]bool{}); err != nil {
		t.Fatal(err)
	}
	flags = append(flags, "-std=c++20", "-fsyntax-only", "-I", top, "-isystem", filepath.Join(NVIDIA(t), "include"), source)
	if output, err := exec.Command("g++", flags...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
