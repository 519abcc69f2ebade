package tcp

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport/stripe"
	"lccl/backends/lccl/internal/transport/transporttest"
)

// waking is the Handler of a node that has only an Endpoint.
type waking struct {
	failures
	endpoint *Endpoint
}

func (w waking) Changed(Purpose) { w.endpoint.Wake() }

func newWorld(t *testing.T, encrypt bool) (w transporttest.World) {
	const size = transporttest.Ranks
	nodes, contacts := make([]*Node, size), make([][]netip.AddrPort, size)
	for rank := range nodes {
		n, err := Listen(session.Options{Secret: auth.NewSecret(nil, "ours"), Rank: rank, Size: size, Interfaces: "lo", TLS: encrypt, Silence: patience})
		require.NoError(t, err)
		nodes[rank], contacts[rank] = n, n.Addresses()
	}
	fail := make([]context.CancelCauseFunc, size)
	for rank, n := range nodes {
		var healthy context.Context
		healthy, fail[rank] = context.WithCancelCause(context.Background())
		e, err := NewEndpoint(n, spin.Manner{Goroutines: true}, func() error { return context.Cause(healthy) }, 100*time.Millisecond)
		require.NoError(t, err)
		e.Stripes = stripe.Most
		n.Start(contacts, waking{make(failures, 16), e})
		t.Cleanup(e.Close)
		t.Cleanup(n.Close)
		w.Endpoints = append(w.Endpoints, e)
	}
	w.Leave = func(rank int) { nodes[rank].Leave() }
	w.Fail = func(rank int, cause error) { fail[rank](cause) }
	return w
}

func TestConformance(t *testing.T) {
	for name, test := range transporttest.Cases {
		for _, encrypt := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/TLS=", encrypt), func(t *testing.T) { test(t, newWorld(t, encrypt)) })
		}
	}
}
