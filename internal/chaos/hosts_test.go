package chaos

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/internal/subprocess"
	"lccl/store"
)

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

// hosts are a round's two, which are both the test's own unless it harms the network.
type hosts [2]subprocess.Host

// cabledHosts returns two namespaces, joined by the interface "cable".
func cabledHosts(t *testing.T) hosts {
	both := hosts{subprocess.NewHost(t), subprocess.NewHost(t)}
	subprocess.Cable(both[0], both[1], "cable", "192.0.2.%d/24")
	return both
}

// arp is turned "on" or "off". Without it, a host loses what it sends.
func (both hosts) arp(state string) {
	for _, h := range both {
		h.Run("ip link set dev cable arp %s", state)
	}
}

// firewall has a rule to "add" or "del", by which each host's own kernel answers what is meant for the other.
// So calls are refused and connections are reset, as by a firewall that rejects, with no need of one.
func (both hosts) firewall(verb string) {
	for i, h := range both {
		h.Run("ip route %s local 192.0.2.%d dev lo", verb, 2-i)
	}
}
