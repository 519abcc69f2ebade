package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func hostOrSkip(t *testing.T, index int) host {
	h, err := newHost(addressOf(index))
	if errors.Is(err, os.ErrPermission) || errors.Is(err, os.ErrNotExist) {
		t.Skipf("this needs root and /dev/net/tun: %v", err)
	}
	require.NoError(t, err)
	t.Cleanup(h.close)
	return h
}

func TestAStreamCrossesTheSwitchWhole(t *testing.T) {
	hosts := []host{hostOrSkip(t, 0), hostOrSkip(t, 1)}
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { assert.NoError(t, forward(ctx, shape{1000, 400, 2 * time.Millisecond}, hosts)) })

	address := net.TCPAddrFromAddrPort(netip.AddrPortFrom(addressOf(1), 1000))
	var listener *net.TCPListener
	var sender *net.TCPConn
	require.NoError(t, hosts[1].run(func() (err error) { listener, err = net.ListenTCP("tcp", address); return err }))
	defer listener.Close()
	require.NoError(t, hosts[0].run(func() (err error) { sender, err = net.DialTCP("tcp", nil, address); return err }))
	defer sender.Close()
	receiver, err := listener.Accept()
	require.NoError(t, err)
	defer receiver.Close()
	require.NoError(t, receiver.SetDeadline(time.Now().Add(time.Minute)))

	sent := make([]byte, 4<<20)
	_, _ = rand.Read(sent)
	running.Go(func() {
		_, err := sender.Write(sent)
		assert.NoError(t, errors.Join(err, sender.CloseWrite()))
	})
	received, err := io.ReadAll(receiver)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, received))
}

func TestRanksRunOnTheirHostsAndTheFirstFailureEndsAll(t *testing.T) {
	hostOrSkip(t, 0)
	run := func(script string) error {
		return job{shape{rate: 100}, 2, 2, []string{"sh", "-c", script}}.run(t.Context())
	}
	assert.NoError(t, run(`[ $HOST_ADDRESS = 198.18.0.$((RANK / 2 + 1)) ] && grep -qF $HOST_ADDRESS /proc/net/fib_trie`))
	assert.EqualError(t, run(`[ $RANK = 3 ] && exit 7; exec sleep 600`), "rank 3: exit status 7")
}
