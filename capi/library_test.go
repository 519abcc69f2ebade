package main

import (
	"debug/elf"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/internal/gpusim"
	"lccl/processgroup"
)

// scenarios has the number of processes for each function in testdata/scenarios.
var scenarios = map[string]int{
	"shorthands": 3, "requests": 3, "sparse_rows": 3, "pending_work": 3, "collectives_in_callbacks": 3, "splitting": 3,
	"bad_handles": 1, "bad_arguments": 2, "larger_structs": 2,
	"compression": 2, "bad_compression": 1, "request_without_compression": 2,
	"mismatch": 3, "timeout": 3, "abort_and_destroy": 3, "death": 3, "interruption": 3, "shrinking": 3,
	"ranks_as_threads": 1, "forked_child": 2, "exit_without_destroy": 3, "denormals": 3, "dangling_empty_arrays": 1,
	"forking_before_the_first_call": 1, "signals_by_sigwait": 2, "masks_and_limits_stay": 1,
	"limits_before_the_first_call": 1, "every_limit_on_address_space": 1, "address_space_used_up_by_the_program": 1,
	"callbacks_that_wait_for_each_other": 2,

	"every_store": 1, "closing_a_store_releases_its_waiters": 1, "bad_store_calls": 1, "status_names": 1,
	"tracing": 3, "bad_trace_calls": 1, "surveying": 2,
	"late_callback": 2, "shared_outputs": 2, "destroying": 2, "places": 2, "pausing": 2, "finishing_at_once": 2,
	"description": 1, "reconfiguring": 1,
	"symmetric_windows": 3, "registered_windows": 3, "bad_window_calls": 2, "window_of_a_dead_rank": 3, "permuting": 3,
	"gpu_operations": 3, "gpu_refusals": 2, "gpu_interruption": 2, "gpu_launch_options": 2,
}

func TestLibrary(t *testing.T) {
	dir := t.TempDir()
	library, suite, loader := dir+"/liblccl.so", dir+"/scenarios.so", dir+"/loader"
	mustRun(t, command(t, sources(t, "../build/lib.sh")[0], library))
	cc := func(args ...string) {
		mustRun(t, command(t, "gcc", slices.Concat(strictly, []string{"-I.", "-pthread"}, args)...))
	}
	cc(slices.Concat(sources(t, "testdata/*/*.c"),
		[]string{"-shared", "-fPIC", "-o", suite, library, "-Wl,-rpath," + dir, "-Wl,-Bsymbolic"})...)
	cc(sources(t, "testdata/loader.c")[0], "-o", loader, "-ldl")

	t.Run("symbols", func(t *testing.T) {
		declared := declaredFunctions(t)
		exported, _ := dynamicSymbols(t, library)
		assert.ElementsMatch(t, declared, exported)
		written, called := dynamicSymbols(t, suite)
		assert.Subset(t, called, declared, "a function of lccl.h has no scenario")
		for _, name := range written {
			assert.True(t, scenarios[name] > 0 || name == "new_table" || name[0] == '_', "%s is never run", name)
		}
	})
	t.Run("needs nothing of NVIDIA's to load", func(t *testing.T) {
		_, undefined := dynamicSymbols(t, library)
		require.Contains(t, undefined, "dlopen")
		for _, name := range undefined {
			assert.NotRegexp(t, `^_*(cu[A-Z]|cuda|nvml|nccl|nvshmem|nvrtc)`, name)
		}
		loading := command(t, loader, suite, "bad_handles")
		loading.Env = append(loading.Env, "LD_BIND_NOW=1", "LD_LIBRARY_PATH=", "LD_DEBUG=libs",
			"RANK=0", "WORLD_SIZE=1", "STORE="+fileURL(t))
		output := mustRun(t, loading)
		assert.Contains(t, output, "passed\n")
		assert.Contains(t, output, "find library=liblccl.so")
		assert.NotRegexp(t, `find library=lib(cuda|nv|nccl)`, output)
	})
	for name, size := range scenarios {
		t.Run(name, func(t *testing.T) {
			env := []string{"STORE=" + fileURL(t)}
			if strings.HasPrefix(name, "gpu_") {
				env = append(env, gpusim.Env(t, gpusim.Kernels, gpusim.NCCL)...)
			}
			for _, output := range runRanks(t, size, env, loader, suite, name) {
				if name == "gpu_launch_options" { // in which an operation fails on purpose
					output = regexp.MustCompile(`.*barrier #3: timed out.*\n`).ReplaceAllString(output, "")
				}
				assert.Equal(t, "passed\n", output)
			}
		})
	}
}

func dynamicSymbols(t *testing.T, path string) (defined, undefined []string) {
	file, err := elf.Open(path)
	require.NoError(t, err)
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	require.NoError(t, err)
	for _, s := range symbols {
		if s.Section == elf.SHN_UNDEF {
			undefined = append(undefined, s.Name)
		} else if elf.ST_BIND(s.Info) != elf.STB_LOCAL {
			defined = append(defined, s.Name)
		}
	}
	return defined, undefined
}

func findInHeader(t *testing.T, pattern string) [][]string {
	header, err := os.ReadFile("lccl.h")
	require.NoError(t, err)
	return regexp.MustCompile(pattern).FindAllStringSubmatch(string(header), -1)
}

func declaredFunctions(t *testing.T) (names []string) {
	for _, match := range findInHeader(t, `(?m)^\w[\w ]* \*?(lccl_\w+)\(`) {
		names = append(names, match[1])
	}
	return names
}

func TestHeaderIsC99AndCPlusPlus(t *testing.T) {
	for _, language := range [][]string{{"-xc", "-std=c99"}, {"-xc++", "-std=c++11"}} {
		args := slices.Concat(language, strictly, []string{"-pedantic", "-fsyntax-only", "lccl.h"})
		mustRun(t, command(t, "gcc", args...))
	}
}

// The values cross the ABI unconverted, so each name must be Go's name for its value.
func TestEnumsAreGosConstants(t *testing.T) {
	exceptions := map[string]string{
		"float8e4m3fn": "float8e4m3", "float8e8m0fnu": "float8e8m0", "float4e2m1fnx2": "float4x2",
		"operation(13)": "monitoredbarrier", "operation(21)": "permute",
	}
	plain := func(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }
	for enum, nameOf := range map[string]func(int) string{
		"lccl_dtype":     func(v int) string { return backends.DType(v).String() },
		"lccl_reduce_op": func(v int) string { return backends.ReduceOp(v).String() },
		"lccl_kind":      func(v int) string { return backends.Kind(v).String() },
	} {
		body := findInHeader(t, `(?s)typedef enum `+enum+` \{(.*?)\}`)[0][1]
		members := regexp.MustCompile(`LCCL_(\w+) = (\d+)`).FindAllStringSubmatch(body, -1)
		for i, member := range members {
			want := plain(nameOf(i + 1))
			if exception, ok := exceptions[want]; ok {
				want = exception
			}
			assert.Equal(t, []string{want, strconv.Itoa(i + 1)}, []string{plain(member[1]), member[2]})
		}
		assert.Contains(t, nameOf(len(members)+1), "(", "Go has a value that %s lacks", enum)
	}
	for name, value := range map[string]int{"ANY_SOURCE": backends.AnySource, "NO_COLOR": backends.NoColor,
		"NO_SOURCE": processgroup.NoSource} {
		assert.Equal(t, strconv.Itoa(value), findInHeader(t, `#define LCCL_`+name+` \((.*)\)`)[0][1])
	}
}
