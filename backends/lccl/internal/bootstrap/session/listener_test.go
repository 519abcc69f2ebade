package session

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/settings"
)

func inGroup(name string) func(*Options) {
	return func(o *Options) { o.Secret = auth.NewSecret(nil, name) }
}

func TestGroupsShareOneListenerUntilTheLastCloses(t *testing.T) {
	var callers, callees []*Port
	for group := range byte(3) {
		in := inGroup(fmt.Sprint(group))
		lastFrom := func(parents []*Port) func(*Options) {
			return func(o *Options) {
				if group == 2 {
					o.Parent, o.Interfaces = parents[0], "nonesuch"
				}
			}
		}
		caller, callee := newPort(t, 0, false, in, lastFrom(callers)), newPort(t, 1, false, in, lastFrom(callees))
		start(caller, callee.Addresses())
		callee.Start(nil, func(_ int, _ uint32, conn *Conn) {
			defer conn.Close()
			if conn.Accept() {
				_, _ = conn.Write([]byte{group})
			}
		}, nil)
		callers, callees = append(callers, caller), append(callees, callee)
		require.Equal(t, callers[0].Addresses(), callee.Addresses())
	}
	for group, caller := range callers {
		conn, err := caller.Call(t.Context(), 1, 0)
		require.NoError(t, err)
		answer, _ := io.ReadAll(conn)
		require.NoError(t, conn.Close())
		assert.Equal(t, []byte{byte(group)}, answer)

		callees[group].Close()
		_, err = caller.Call(t.Context(), 1, 0)
		require.ErrorContains(t, err, "has left the group")
		caller.Close()
	}
	_, err := net.Dial("tcp", callees[0].Addresses()[0].String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	_, err = Listen(Options{Parent: callees[0]})
	assert.ErrorIs(t, err, backends.ErrClosed)
}

func TestPortsSayWhereToListen(t *testing.T) {
	var others [2]*net.TCPListener // as other ranks' processes would
	var addresses [2]netip.AddrPort
	for i := range others {
		var err error
		others[i], err = net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		require.NoError(t, err)
		defer others[i].Close()
		addresses[i] = netip.MustParseAddrPort(others[i].Addr().String())
	}
	ports, err := settings.ParsePorts(fmt.Sprint(addresses[0].Port(), ",", addresses[1].Port()))
	require.NoError(t, err)
	newPort(t, 0, false) // whose listener is not on one of them

	_, err = Listen(Options{OneMachine: true, Ports: ports})
	require.ErrorIs(t, err, backends.ErrSystem)
	require.ErrorContains(t, err, fmt.Sprintf("LCCL_PORTS is %q, but no such port is free", ports))

	require.NoError(t, others[1].Close())
	for _, group := range []string{"a", "b"} {
		assert.Equal(t, addresses[1:], newPort(t, 0, false, inGroup(group), func(o *Options) { o.Ports = ports }).Addresses())
	}
}

func FuzzGreeting(f *testing.F) {
	f.Add([]byte{2, 0, 0, 0, 7, 0, 0, 0, 1})
	f.Add([]byte{3, 0, 0, 128, 7, 0, 0, 0, 0})
	p := &Port{Options: Options{Size: 3}}
	f.Fuzz(func(t *testing.T, input []byte) {
		_, valid := p.readGreeting(bytes.NewReader(input))
		assert.Equal(t, len(input) >= 9 && input[0] < 3 && input[1]|input[2]|input[3] == 0, valid)
	})
}

func FuzzStranger(f *testing.F) {
	p, err := Listen(Options{Size: 3, OneMachine: true, Silence: patience})
	require.NoError(f, err)
	defer p.Close()
	p.Start(nil, func(int, uint32, *Conn) { panic("a stranger was admitted") }, func(error) {})
	f.Add(true, []byte{22, 3, 1, 0, 4, 1, 0, 0, 0})
	f.Add(false, []byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, knowsName bool, input []byte) {
		conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(p.Addresses()[0]))
		require.NoError(t, err)
		defer conn.Close()
		_ = conn.SetLinger(0) // or a long run would use up the ports
		if knowsName {
			input = append(bytes.Clone(p.name[:]), input...)
		}
		_, _ = conn.Write(input) // may be cut short
		_ = conn.CloseWrite()
		answer, _ := io.ReadAll(conn)
		assert.Less(t, len(answer), maxHandshake)
	})
}
