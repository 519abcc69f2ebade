package ptx

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"lccl/internal/gpusim"
)

var update = flag.Bool("update", false, "write kernels.ptx anew")

// needSources skips a test where there is no source tree. Reading the
// files tells go test that its cached result depends on them.
func needSources(t *testing.T) {
	t.Helper()
	if gpusim.Real() {
		t.Skip("this test needs the source tree")
	}
	paths, _ := filepath.Glob("*/*.*") // the pattern is well formed
	for _, path := range paths {
		if _, err := os.ReadFile(path); err != nil {
			t.Fatal(err)
		}
	}
}

func execute(t *testing.T, command *exec.Cmd) (stdout, stderr string) {
	t.Helper()
	var out, log bytes.Buffer
	command.Stdout, command.Stderr = &out, &log
	if err := command.Run(); err != nil {
		t.Fatalf("%s: %v\n%s", command.Args[0], err, &log)
	}
	return out.String(), log.String()
}

func TestPTXIsCurrent(t *testing.T) {
	t.Parallel()
	needSources(t)
	nvidia, driver := gpusim.NVIDIA(t), filepath.Join(t.TempDir(), "nvrtc")
	lib := filepath.Join(nvidia, "lib")
	execute(t, exec.Command("gcc", "-isystem", filepath.Join(nvidia, "include"), "-o", driver,
		"testdata/nvrtc.c", filepath.Join(lib, "libnvrtc.so.12")))

	// A fused multiply and add would round once where the CPU's engine rounds twice.
	compile := exec.Command(driver, `#include "kernels.cu"`, "-Icuda", "--gpu-architecture=compute_70", "--std=c++17", "--fmad=false")
	compile.Env = append(os.Environ(), "LD_LIBRARY_PATH="+lib)
	fresh, warnings := execute(t, compile)
	if warnings != "" {
		t.Errorf("NVRTC warns:\n%s", warnings)
	}
	if *update {
		if err := os.WriteFile("kernels.ptx", []byte(fresh), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if fresh != text {
		t.Error("kernels.ptx is not what its source compiles to: run go generate")
	}
}

func TestPTXAssemblesWithoutSpills(t *testing.T) {
	needSources(t)
	ptxas := filepath.Join(gpusim.NVIDIA(t), "bin", "ptxas")
	t.Parallel()
	for _, gpu := range []string{"sm_75", "sm_80", "sm_90"} {
		t.Run(gpu, func(t *testing.T) {
			t.Parallel()
			_, report := execute(t, exec.Command(ptxas, "--verbose", "--warning-as-error", "--gpu-name", gpu,
				"--output-file", filepath.Join(t.TempDir(), "cubin"), "kernels.ptx"))
			t.Log(report)
			clean := strings.Count(report, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
			if kernels := strings.Count(text, ".entry "); clean != kernels || clean != strings.Count(report, "stack frame") {
				t.Errorf("%d of %d kernels keep to their registers", clean, kernels)
			}
		})
	}
}
