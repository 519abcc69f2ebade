package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Spelt out, so that a change of the protocol cannot go unnoticed.
const helloOfRank9 = "lccl-tcp\x01\x00\x00\x00\x09\x00\x00\x00"

func startServer(t *testing.T, times serverTimes) (server *tcpServer, rank0 Client, url string) {
	server, err := listen(t.Context(), "127.0.0.1:0", times)
	require.NoError(t, err)
	rank0 = newClient("server", server)
	t.Cleanup(func() { require.NoError(t, rank0.Close()) })
	return server, rank0, "tcp://" + server.listener.Addr().String()
}

func (t *table) waiters() (count int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.awaited {
		count += max(a.waiters, 1)
	}
	return count
}

func rawClient(t *testing.T, server *tcpServer, send string) net.Conn {
	conn, err := net.Dial("tcp", server.listener.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, send)
	require.NoError(t, err)
	return conn
}

func TestTCPHosts(t *testing.T) {
	for _, host := range []string{"127.0.0.1", "localhost", "::1"} {
		t.Run(host, func(t *testing.T) {
			probe, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
			if err != nil {
				t.Skip("this machine has no such address: ", err)
			}
			require.NoError(t, probe.Close())
			url := "tcp://" + net.JoinHostPort(host, strconv.Itoa(probe.Addr().(*net.TCPAddr).Port))
			rank0 := mustOpen(t, url, 0)
			assert.True(t, rank0.(*client).driver.(*tcpServer).listener.Addr().(*net.TCPAddr).IP.IsLoopback())
			mustSet(t, mustOpen(t, url, 1), "key", "value")
			requireValue(t, rank0, "key", "value")
		})
	}
	assert.Equal(t, ":1", listenAddress("node0:1"))
	assert.Equal(t, ":1", listenAddress("[2001:db8::1]:1"))
}

func TestTCPClientWaitsForTheServer(t *testing.T) {
	url := "tcp://" + freeAddress(t, "127.0.0.1")
	_, err := Open(within(t, 300*time.Millisecond), url, 1)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "rank 0, which serves the store, cannot be reached")

	ctx := within(t, patience)
	early := background(func() error {
		s, err := Open(ctx, url, 1)
		if err != nil {
			return err
		}
		return errors.Join(s.Set(ctx, "key", []byte("early")), s.Close())
	})
	time.Sleep(50 * time.Millisecond)
	requireValue(t, mustOpen(t, url, 0), "key", "early")
	require.NoError(t, <-early)
}

func TestTCPPortOfAnotherProgram(t *testing.T) {
	answering := func(answer string) string {
		return "tcp://" + serveLoopback(t, func(conn net.Conn) {
			_, _ = io.WriteString(conn, answer)
			_, _ = io.Copy(io.Discard, conn)
		})
	}
	_, err := Open(within(t, patience), answering(""), 0)
	assert.ErrorContains(t, err, "choose a free port")
	_, err = Open(within(t, 500*time.Millisecond), answering(""), 1)
	assert.ErrorContains(t, err, "no lccl store answers")
	_, err = Open(within(t, patience), answering("HTTP/1.1 400 Bad Request\r\n"), 1)
	assert.ErrorContains(t, err, "not an lccl store")
	_, err = Open(within(t, patience), answering("lccl-tcp\x02\x00\x00\x00\x00\x00\x00\x00"), 1)
	assert.ErrorContains(t, err, "protocol 1 here, 2 there")
}

func TestTCPServerForgetsWaiters(t *testing.T) {
	server, _, url := startServer(t, defaultServerTimes)
	s := mustOpen(t, url, 1)
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, closed := background(func() error { return s.Wait(ctx, "a") }), startWait(t, s, "b")
	eventually(t, func() bool { return server.waiters() == 2 })
	cancel()
	eventually(t, func() bool { return server.waiters() == 1 })
	require.NoError(t, s.Close())
	eventually(t, func() bool { return server.waiters() == 0 })
	assert.Error(t, <-cancelled)
	assert.Error(t, <-closed)
}

func TestTCPServerLetsClientsFinish(t *testing.T) {
	server, rank0, url := startServer(t, serverTimes{stall: patience, linger: time.Hour})
	s := mustOpen(t, url, 1)
	mustSet(t, rank0, "key", "last words")
	closed := background(rank0.Close)
	<-server.accepting
	requireValue(t, s, "key", "last words")
	assert.Empty(t, closed)
	require.NoError(t, s.Close())
	require.NoError(t, <-closed)
}

func TestTCPServerGoesAway(t *testing.T) {
	server, rank0, url := startServer(t, serverTimes{stall: patience, linger: time.Millisecond})
	s := mustOpen(t, url, 1)
	blocked := startWait(t, s, "never")
	eventually(t, func() bool { return server.waiters() == 1 })
	require.NoError(t, rank0.Close())
	assert.ErrorContains(t, <-blocked, "lost the connection to rank 0")
	assert.ErrorContains(t, s.Set(within(t, patience), "key", nil), "lost the connection to rank 0")
}

func TestTCPStoresFollowEachOtherOnOnePort(t *testing.T) {
	const ranks, rounds = 3, 10
	url, ctx := "tcp://"+freeAddress(t, "127.0.0.1"), within(t, patience)
	meet := func(rank int) error {
		s, err := Open(ctx, url, rank)
		if err != nil {
			return err
		}
		err = errors.Join(s.Set(ctx, strconv.Itoa(rank), nil), s.Wait(ctx, "0", "1", "2"))
		if sum, _ := s.Add(ctx, fmt.Sprint("visits of ", rank), 1); err == nil && sum != 1 {
			err = fmt.Errorf("rank %d joined the previous store", rank)
		}
		if rank == 0 {
			time.Sleep(10 * time.Millisecond) // the others come back first
		}
		return errors.Join(err, s.Close())
	}
	var results []<-chan error
	for rank := range ranks {
		results = append(results, background(func() (err error) {
			for round := 0; round < rounds && err == nil; round++ {
				err = meet(rank)
			}
			return err
		}))
	}
	for _, result := range results {
		assert.NoError(t, <-result)
	}
}

// Close ends the blocked calls, whose cancellations may be written after it has shut the connection's sending side.
func TestTCPCloseWaitsForTheServerThoughCallsWereBlocked(t *testing.T) {
	const calls, delay = 20, 50 * time.Millisecond
	arrived := make(chan struct{}, calls)
	s := mustOpen(t, "tcp://"+serveLoopback(t, func(conn net.Conn) {
		_, _ = conn.Write(encodeHello(0))
		for _, err := readHello(conn); err == nil; {
			var r request
			if _, r, err = readRequest(conn); r.op == opWait {
				arrived <- struct{}{}
			}
		}
		time.Sleep(delay)
	}), 1)
	for range calls {
		background(func() error { return s.Wait(t.Context(), "never") })
		<-arrived
	}
	start := time.Now()
	require.NoError(t, s.Close())
	assert.GreaterOrEqual(t, time.Since(start), delay)
}

func TestTCPRankMayComeBack(t *testing.T) {
	_, rank0, url := startServer(t, serverTimes{stall: patience, rejoin: 10 * time.Millisecond})
	mustSet(t, rank0, "key", "value")
	for range 3 {
		s := mustOpen(t, url, 1)
		requireValue(t, s, "key", "value")
		require.NoError(t, s.Close())
	}
}

func TestTCPServerDropsBadClients(t *testing.T) {
	server, _, url := startServer(t, serverTimes{stall: time.Second})
	good := mustOpen(t, url, 1)
	blocked := startWait(t, good, "key")
	header := func(op byte, sizes string) string {
		return helloOfRank9 + "idididid" + string([]byte{op}) + "deltadel" + sizes
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	conns := map[string]net.Conn{}
	for name, send := range map[string]string{
		"silent":        "",
		"garbage":       "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
		"newer":         "lccl-tcp\x02\x00\x00\x00\x09\x00\x00\x00",
		"half a header": helloOfRank9 + "id",
		"unknown op":    header(99, "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"),
		"huge key":      header(1, "\xff\xff\xff\xff\x00\x00\x00\x00\x00\x00\x00\x00"),
		"huge value":    header(1, "\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x01"),
		"empty promise": header(6, "\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x01"),
	} {
		conns[name] = rawClient(t, server, send)
	}
	for name, conn := range conns {
		answer, err := io.ReadAll(conn)
		assert.NotErrorIs(t, err, os.ErrDeadlineExceeded, name)
		if name == "newer" {
			assert.Equal(t, "lccl-tcp\x01\x00\x00\x00\x00\x00\x00\x00", string(answer))
		}
	}
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20))

	mustSet(t, good, "key", "") // it was idle for as long as they stalled
	require.NoError(t, <-blocked)
}

func TestTCPClientThatDoesNotReadIsBoundedAndDropped(t *testing.T) {
	server, rank0, _ := startServer(t, serverTimes{stall: time.Second})
	flood := []byte(helloOfRank9)
	for id := range uint64(maxWaits + 1) {
		flood = append(flood, encodeRequest(id, request{op: opGet, key: "key"})...)
	}
	conn := rawClient(t, server, string(flood))
	_, err := readHello(conn)
	require.NoError(t, err)
	refusal, err := readReply(conn)
	require.NoError(t, err)
	require.ErrorContains(t, refusal.err, "more than 4096 calls")

	require.NoError(t, rank0.Set(t.Context(), "key", make([]byte, 1<<20)))
	eventually(t, func() bool {
		server.ranksMu.Lock()
		defer server.ranksMu.Unlock()
		return server.ranks[9] == 0
	})
}

func FuzzTCPFrames(f *testing.F) {
	f.Add([]byte(helloOfRank9))
	f.Add(encodeRequest(1, request{opCompareAndSet, "key", []byte("new"), []byte("old"), -1}))
	f.Add([]byte("idididid\x01\x02\x00\x00\x00ok"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if rank, err := readHello(bytes.NewReader(data)); err == nil {
			require.True(t, bytes.HasPrefix(data, encodeHello(int(rank))))
		}
		if id, r, err := readRequest(bytes.NewReader(data)); err == nil {
			require.NoError(t, r.validate())
			require.True(t, bytes.HasPrefix(data, encodeRequest(id, r)))
		}
		if r, err := readReply(bytes.NewReader(data)); err == nil {
			head, body := r.encode()
			require.True(t, bytes.HasPrefix(data, append(head, body...)))
		}
	})
}
