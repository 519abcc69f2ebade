package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/internal/unavailable"
)

// These are the steps of docs/c.md and docs/go.md, but for `go mod tidy`, which needs the network.
var examples = map[string]struct{ sources, build string }{
	"c": {"../examples/c/*.c", `
		make -C "$LCCL" install PREFIX="$PWD/prefix"
		export PKG_CONFIG_PATH="$PWD/prefix/lib/pkgconfig"
		cc -std=c99 -Wall -Wextra -Werror "$LCCL/examples/c/all_reduce.c" -o all_reduce \
			$(pkg-config --cflags --libs lccl) -Wl,-rpath,"$(pkg-config --variable=libdir lccl)"`},
	"go": {"../examples/go/*.go", `
		cp "$LCCL/examples/go/main.go" "$LCCL/go.sum" .
		go mod init all_reduce
		go mod edit -require=lccl@v0.0.0 -replace=lccl="$LCCL"
		GOPROXY=off go build -mod=mod`},
}

func TestExamples(t *testing.T) {
	checkout, err := filepath.Abs("..")
	require.NoError(t, err)
	for language, example := range examples {
		t.Run(language, func(t *testing.T) {
			if _, err := exec.LookPath("pkg-config"); err != nil && language == "c" {
				unavailable.Skipf(t, "the C example is not tested: pkg-config is not on PATH")
			}
			sources(t, example.sources)
			build := command(t, "sh", "-ec", example.build)
			build.Dir, build.Env = t.TempDir(), append(build.Env, "LCCL="+checkout, "MAKEFLAGS=")
			mustRun(t, build)
			runOverEveryStore(t, filepath.Join(build.Dir, "all_reduce"))
		})
	}
}

func runOverEveryStore(t *testing.T, program string) {
	const ranks = 3
	assertSums := func(t *testing.T, output string) {
		for rank := range ranks {
			assert.Contains(t, output, fmt.Sprintf("rank %d of 3: 1000 sums are right, from 3 to 3000\n", rank))
		}
	}
	for name, url := range map[string]func(*testing.T) string{
		"file":  fileURL,
		"tcp":   func(t *testing.T) string { return "tcp://127.0.0.1:" + freePort(t) },
		"redis": startRedis,
	} {
		t.Run(name, func(t *testing.T) { assertSums(t, fmt.Sprint(runRanks(t, ranks, nil, program, url(t)))) })
	}
	t.Run("torchrun", func(t *testing.T) {
		python := os.Getenv("LCCL_TEST_PYTHON")
		if python == "" {
			unavailable.Skipf(t, "torchrun is not tested: set LCCL_TEST_PYTHON to a Python that has torch")
		}
		torchrun := command(t, python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1",
			fmt.Sprint("--nproc-per-node=", ranks), "--no-python", program)
		torchrun.Env = append(torchrun.Env, "TMPDIR="+t.TempDir())
		assertSums(t, mustRun(t, torchrun))
	})
}

func startRedis(t *testing.T) (url string) {
	if _, err := exec.LookPath("redis-server"); err != nil {
		unavailable.Skipf(t, "the Redis store is not tested: redis-server is not on PATH")
	}
	port := freePort(t)
	server := command(t, "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", t.TempDir())
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })   // the test's context has killed it
	return "redis://127.0.0.1:" + port + "/0" // clients retry until it listens
}
