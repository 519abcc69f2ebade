package store

import (
	"context"
	"net"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/internal/subprocess"
)

// patience bounds waits that should end at once, on a busy machine.
const patience = time.Minute

func TestMain(m *testing.M) {
	subprocess.Main(subprocess.Mains{
		"file-adder": patiently(fileAdder), "redis-outage": patiently(redisOutage), "torchrun-worker": patiently(torchrunWorker),
	})
	goleak.VerifyTestMain(m)
}

func patiently(main func(ctx context.Context, args []string) error) func([]string) error {
	return func(args []string) error {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		return main(ctx, args)
	}
}

// startProcess returns a function that kills the process, which the test's end also does.
func startProcess(t *testing.T, cmd *exec.Cmd) (kill func()) {
	p, err := subprocess.Start(cmd)
	require.NoError(t, err)
	t.Cleanup(p.Kill)
	return p.Kill
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func mustOpen(t *testing.T, url string, rank int) Client {
	t.Helper()
	c, err := Open(within(t, patience), url, rank)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

func mustOpenFromEnv(t *testing.T, env map[string]string, rank int) Client {
	t.Helper()
	c, err := OpenFromEnv(within(t, patience), func(name string) string { return env[name] }, rank)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

func freeAddress(t *testing.T, host string) string {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return listener.Addr().String()
}

func mustSet(t *testing.T, s Store, key, value string) {
	t.Helper()
	require.NoError(t, s.Set(within(t, patience), key, []byte(value)))
}

func requireValue(t *testing.T, s Store, key, want string) {
	t.Helper()
	got, err := s.Get(within(t, patience), key)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func requireAbsent(t *testing.T, s Store, key string) {
	t.Helper()
	exists, err := s.Check(within(t, patience), key)
	require.NoError(t, err)
	require.False(t, exists, "key %q", key)
}

func background(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

func startWait(t *testing.T, s Store, key string) <-chan error {
	ctx := within(t, patience)
	return background(func() error { return s.Wait(ctx, key) })
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, 2*time.Millisecond)
}

// serveLoopback handles each connection to the address that it returns, until the test ends.
func serveLoopback(t *testing.T, handle func(net.Conn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			running.Go(func() {
				handle(conn)
				_ = conn.Close()
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return listener.Addr().String()
}
