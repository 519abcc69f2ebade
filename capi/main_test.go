package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// patience bounds any command, builds included, on a busy machine.
const patience = 3 * time.Minute

var strictly = []string{"-Wall", "-Wextra", "-Werror"}

func command(t *testing.T, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = os.Environ()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	return cmd
}

func mustRun(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v\n%s", cmd.Args, output)
	return string(output)
}

// sources returns the files that match pattern. Looking at them tells Go's test cache that they matter.
func sources(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	return paths
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

// runRanks runs a program once for each rank, with torchrun's variables and env, and returns the outputs.
func runRanks(t *testing.T, size int, env []string, name string, args ...string) []string {
	env = append(env, fmt.Sprint("WORLD_SIZE=", size), "MASTER_ADDR=127.0.0.1", "MASTER_PORT="+freePort(t))
	outputs := make([]string, size)
	var ranks sync.WaitGroup
	for rank := range size {
		cmd := command(t, name, args...)
		cmd.Env = append(append(cmd.Env, env...), fmt.Sprint("RANK=", rank))
		ranks.Go(func() {
			output, err := cmd.CombinedOutput()
			assert.NoError(t, err, "rank %d: %s", rank, output)
			outputs[rank] = string(output)
		})
	}
	ranks.Wait()
	return outputs
}

func fileURL(t *testing.T) string { return "file://" + filepath.Join(t.TempDir(), "store") }
