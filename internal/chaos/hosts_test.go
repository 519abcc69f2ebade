package chaos

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/internal/unavailable"
	"lccl/store"
)

// A host is a thread whose children are in its network namespace, and die with it.
// A namespace of its own has no name, so it goes with them, however the test ends.
type host struct {
	t      *testing.T
	thread int
	jobs   chan func()
}

func newHost(t *testing.T, apart bool) *host {
	h := &host{t: t, jobs: make(chan func())}
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		for job := range h.jobs {
			job()
		}
	}()
	t.Cleanup(func() { close(h.jobs) })
	err := h.do(func() error {
		if h.thread = unix.Gettid(); !apart {
			return nil
		}
		if _, err := exec.LookPath("ip"); err != nil {
			return err
		}
		return unix.Unshare(unix.CLONE_NEWNET)
	})
	if err != nil {
		unavailable.Skipf(t, "making network namespaces needs root, and iproute2's ip: %v", err)
	}
	return h
}

func (h *host) do(job func() error) error {
	result := make(chan error)
	h.jobs <- func() { result <- job() }
	return <-result
}

func (h *host) ip(format string, args ...any) {
	require.NoError(h.t, h.do(func() error {
		if out, err := exec.Command("ip", strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	}))
}

// serveStore returns the URL of a TCP store on loopback.
func serveStore(t *testing.T) string {
	for attempt := 1; ; attempt++ {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		require.NoError(t, free.Close())
		url := "tcp://" + free.Addr().String()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		server, err := store.Open(ctx, url, 0)
		if cancel(); err == nil {
			t.Cleanup(func() { _ = server.Close() })
			return url
		}
		require.Less(t, attempt, 5, err) // another round may have taken the port
	}
}

// hosts are a round's two, which are one and the same unless it harms the network.
type hosts [2]*host

// cabledHosts returns two namespaces, joined by the interface "cable".
func cabledHosts(t *testing.T) hosts {
	both := hosts{newHost(t, true), newHost(t, true)}
	both[0].ip("link add name cable type veth peer name cable netns %d", both[1].thread)
	for i, h := range both {
		h.ip("address add 192.0.2.%d/24 dev cable", i+1)
		h.ip("link set dev lo up")
		h.ip("link set dev cable up")
	}
	return both
}

// arp is turned "on" or "off". Without it, a host loses what it sends.
func (both hosts) arp(state string) {
	for _, h := range both {
		h.ip("link set dev cable arp %s", state)
	}
}

// firewall has a rule to "add" or "del", by which each host's own kernel answers what is meant for the other.
// So calls are refused and connections are reset, as by a firewall that rejects, with no need of one.
func (both hosts) firewall(verb string) {
	for i, h := range both {
		h.ip("route %s local 192.0.2.%d dev lo", verb, 2-i)
	}
}
