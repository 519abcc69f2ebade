package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
)

func python(t *testing.T) string {
	unavailable.SkipIfQuick(t)
	path := os.Getenv("LCCL_TEST_PYTHON")
	if path == "" {
		unavailable.Skipf(t, "torchrun's store is not tested: set LCCL_TEST_PYTHON to a Python that has torch")
	}
	return path
}

// Serves on the socket that it inherits, until its input ends.
const torchServer = `
import sys
from torch.distributed import TCPStore
store = TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False, master_listen_fd=3)
store.set("lccl/1/run/from torch", b"\0hello")
print(flush=True)
sys.stdin.read()
`

func startTorchStore(t *testing.T) (address string, kill func()) {
	path := python(t)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IP{127, 0, 0, 1}})
	require.NoError(t, err)
	file, err := listener.File()
	require.NoError(t, err)
	cmd := subprocess.Command(path, "-W", "ignore", "-c", torchServer, strconv.Itoa(listener.Addr().(*net.TCPAddr).Port))
	cmd.ExtraFiles, cmd.Stderr = []*os.File{file}, os.Stderr
	_, err = cmd.StdinPipe()
	require.NoError(t, err)
	ready, err := cmd.StdoutPipe()
	require.NoError(t, err)
	kill = startProcess(t, cmd)
	require.NoError(t, errors.Join(file.Close(), listener.Close()))
	_, err = ready.Read(make([]byte, 1))
	require.NoError(t, err, "torch's store did not start")
	return listener.Addr().String(), kill
}

func torchrunEnv(address, runID string) map[string]string {
	host, port, _ := net.SplitHostPort(address)
	return map[string]string{
		"MASTER_ADDR": host, "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": runID,
	}
}

// useTorchStoreToItsEnd kills the store that startTorchStore has started.
func useTorchStoreToItsEnd(t *testing.T, address string, kill func()) {
	s := mustOpenFromEnv(t, torchrunEnv(address, "run"), 0)
	requireValue(t, s, "from torch", "\x00hello")

	ranksMeetHoweverTheySpellTheMaster(t, address)

	restarted := torchrunEnv(address, "run")
	restarted["TORCHELASTIC_RESTART_COUNT"] = "1" // while the first node's is still 0
	requireValue(t, mustOpenFromEnv(t, restarted, 1), "from torch", "\x00hello")

	other := mustOpenFromEnv(t, torchrunEnv(address, "another run"), 0)
	requireAbsent(t, other, "from torch")
	requireCloseReleases(t, other)

	blocked := startWait(t, s, "never")
	time.Sleep(30 * time.Millisecond)
	kill()
	assert.ErrorContains(t, <-blocked, "lost the connection to torchrun")
}

func TestTorchrunsPortOfAnotherProgram(t *testing.T) {
	env := torchrunEnv(serveLoopback(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, "HTTP/1.1 400 Bad Request\r\n")
		_, _ = io.Copy(io.Discard, conn)
	}), "run")
	_, err := OpenFromEnv(within(t, patience), func(name string) string { return env[name] }, 0)
	assert.ErrorIs(t, err, errNotTorch)
}

// torchrunWorker meets the other ranks. The last rank then fails once, so that torchrun restarts all.
func torchrunWorker(ctx context.Context, _ []string) error {
	rank, _ := strconv.Atoi(os.Getenv("RANK"))
	size, _ := strconv.Atoi(os.Getenv("WORLD_SIZE"))
	attempt := os.Getenv("TORCHELASTIC_RESTART_COUNT")
	c, err := OpenFromEnv(ctx, nil, rank)
	if err != nil {
		return err
	}
	s := WithPrefix(attempt+"/", c)
	arrived, err := s.Add(ctx, "arrived", 1)
	if err == nil && int(arrived) == size {
		err = s.Set(ctx, "all", nil)
	}
	if err = errors.Join(err, s.Wait(ctx, "all"), c.Close()); err != nil {
		return err
	}
	if attempt == "0" && rank == size-1 {
		return errors.New("failing on purpose")
	}
	fmt.Printf("attempt %s: met %d ranks\n", attempt, size)
	return nil
}

func TestUnderTorchrunWithARestart(t *testing.T) {
	cmd := subprocess.Command(python(t), "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1",
		"--nproc-per-node=3", "--max-restarts=1", "--no-python")
	cmd.Args = append(cmd.Args, subprocess.Self("torchrun-worker").Args...)
	cmd.Env = append(cmd.Env, "TMPDIR="+t.TempDir())
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Equal(t, 3, strings.Count(string(output), "attempt 1: met 3 ranks"), "%s", output)
}

func FuzzTorchValue(f *testing.F) {
	f.Add([]byte("\x02\x00\x00\x00\x00\x00\x00\x00ok"))
	f.Add([]byte("\x02\x00\x00\x00\x01\x00\x00\x00ok"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if value, err := readSized(bytes.NewReader(data)); err == nil {
			require.True(t, bytes.HasPrefix(data, appendSized(nil, value)))
		}
	})
}
