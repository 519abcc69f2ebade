package tcp

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends/lccl/internal/auth"
)

const patience = 30 * time.Second

// failures is a Handler that keeps what Failed is told.
type failures chan error

func (failures) Changed(Purpose)      {}
func (failures) Serve(int, Conn)      {}
func (failures) Drain(int) bool       { return false }
func (failures) Reported([]byte)      {}
func (failures) Status() []byte       { return nil }
func (f failures) Failed(cause error) { f <- cause }

func (f failures) first() error {
	select {
	case err := <-f:
		return err
	default:
		return nil
	}
}

// pair returns ranks 0 and 1. If via is not nil, each is called at the address that via returns for its own.
func pair(t *testing.T, encrypt bool, via func(netip.AddrPort) netip.AddrPort) (nodes [2]*Node, failed failures) {
	contacts := make([][]netip.AddrPort, len(nodes))
	for rank := range nodes {
		n, err := Listen(Options{Secret: auth.NewSecret(nil, "ours"), Rank: rank, Size: 2, Interfaces: "lo", TLS: encrypt, Silence: patience})
		require.NoError(t, err)
		nodes[rank], contacts[rank] = n, n.Addresses()
		if via != nil {
			contacts[rank] = []netip.AddrPort{via(n.Addresses()[0])}
		}
	}
	failed = make(failures, 16)
	for _, n := range nodes {
		n.Start(contacts, [][]int{{1 - n.Rank}}, failed, nil)
		t.Cleanup(n.Close)
	}
	return nodes, failed
}

var payload = bytes.Repeat([]byte("a private gradient "), 10_000)

func carry(t *testing.T, from, to *Node, purpose Purpose) {
	out, in := from.Link(to.Rank, purpose), to.Link(from.Rank, purpose)
	got, deadline := make([]byte, len(payload)), time.Now().Add(patience)
	for written, read := 0, 0; read < len(got); {
		require.True(t, time.Now().Before(deadline), "%d bytes came", read)
		if written < len(payload) {
			n, _ := out.Write(nil, payload[written:])
			written += n
		}
		n, _ := in.Read(got[read:])
		if read += n; n == 0 {
			time.Sleep(time.Millisecond)
		}
	}
	require.True(t, bytes.Equal(payload, got))
}

// A relay passes connections on, and records what the callers send.
type relay struct {
	t *testing.T
	// terminate, if not nil, makes the relay the other end of both sides' TLS.
	terminate *tls.Config

	mu    sync.Mutex
	heard [][]byte
}

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) {
	f(b)
	return len(b), nil
}

func (r *relay) to(target netip.AddrPort) netip.AddrPort {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(r.t, err)
	var running sync.WaitGroup
	r.t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for caller, err := listener.Accept(); err == nil; caller, err = listener.Accept() {
			running.Go(func() { r.serve(caller, target) })
		}
	})
	return netip.MustParseAddrPort(listener.Addr().String())
}

func (r *relay) serve(caller net.Conn, target netip.AddrPort) {
	defer caller.Close()
	callee, err := net.Dial("tcp", target.String())
	if err != nil {
		return
	}
	if r.terminate != nil {
		caller, callee = tls.Server(caller, r.terminate), tls.Client(callee, r.terminate)
	}
	r.mu.Lock()
	i := len(r.heard)
	r.heard = append(r.heard, nil)
	r.mu.Unlock()
	var back sync.WaitGroup
	back.Go(func() {
		_, _ = io.Copy(caller, callee)
		_ = caller.Close()
	})
	_, _ = io.Copy(callee, io.TeeReader(caller, writerFunc(func(b []byte) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.heard[i] = append(r.heard[i], b...)
	})))
	_ = callee.Close()
	back.Wait()
}

// call returns what was sent on the first connection that carried text, or nil.
func (r *relay) call(text string) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, sent := range r.heard {
		if bytes.Contains(sent, []byte(text)) {
			return slices.Clone(sent)
		}
	}
	return nil
}

func TestTLSHidesThePayload(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		r := &relay{t: t}
		nodes, failed := pair(t, encrypt, r.to)
		carry(t, nodes[0], nodes[1], Collectives)
		assert.Equal(t, encrypt, r.call("private gradient") == nil)
		assert.NoError(t, failed.first())
	}
}

func TestRelayCannotTerminateTLS(t *testing.T) {
	config, err := throwawayTLS()
	require.NoError(t, err)
	r := &relay{t: t, terminate: config}
	nodes, failed := pair(t, true, r.to)
	select {
	case err := <-failed:
		assert.ErrorContains(t, err, "does not know this group's secret")
	case <-time.After(patience):
		t.Error("no failure")
	}
	assert.NotNil(t, r.call("lccl"), "the relay did read the greeting")
	assert.False(t, nodes[1].Watches(0))
}

func TestStrangersDoNotDisturb(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		t.Run(fmt.Sprint("TLS=", encrypt), func(t *testing.T) {
			r := &relay{t: t}
			nodes, failed := pair(t, encrypt, r.to)
			carry(t, nodes[1], nodes[0], Collectives)
			r.mu.Lock()
			recorded := slices.Clone(slices.MaxFunc(r.heard, func(a, b []byte) int { return len(a) - len(b) }))
			r.mu.Unlock()
			call := func() net.Conn {
				conn, err := net.Dial("tcp", nodes[1].Addresses()[0].String())
				require.NoError(t, err)
				t.Cleanup(func() { _ = conn.Close() })
				return conn
			}
			for range 300 {
				call()
			}
			for name, input := range map[string][]byte{
				"garbage":                []byte("GET / HTTP/1.1\r\n\r\n"),
				"another version":        {'l', 'c', 'c', 'l', auth.Version + 1, 0, 0, 0},
				"an oversized rank":      append([]byte{'l', 'c', 'c', 'l', auth.Version, 0, 0, 0}, bytes.Repeat([]byte{255}, 99)...),
				"an oversized TLS hello": {22, 3, 1, 0, 4, 1, 255, 255, 255},
				"a replay":               recorded,
			} {
				conn := call()
				require.NoError(t, conn.SetDeadline(time.Now().Add(4*time.Second))) // sooner than silence is refused
				_, _ = conn.Write(input)                                            // may be cut short
				_, err := io.Copy(io.Discard, conn)
				assert.NotErrorIs(t, err, os.ErrDeadlineExceeded, name)
			}
			carry(t, nodes[0], nodes[1], Collectives)
			carry(t, nodes[1], nodes[0], Messages)
			assert.NoError(t, failed.first())
		})
	}
}

func TestLinkEndsIfThePeerLeavesAfterAKnock(t *testing.T) {
	nodes, failed := pair(t, false, nil)
	require.Eventually(t, func() bool { return len(nodes[1].Unwatched()) == 0 }, patience, time.Millisecond)
	nodes[0].link(1, Messages) // so that it takes the knock, but never calls back
	l := nodes[1].Link(0, Messages)
	require.Never(t, l.Ended, 200*time.Millisecond, 10*time.Millisecond)
	nodes[0].Leave()
	assert.Eventually(t, l.Ended, patience, 10*time.Millisecond)
	assert.NoError(t, failed.first())
}

func FuzzReadNotice(f *testing.F) {
	f.Add([]byte{goodbye, 0, 0})
	f.Add([]byte{failure, 2, 0, '{', '}', goodbye})
	f.Add([]byte{status, 255, 255, 0})
	f.Add(append([]byte{status, 1, 8}, make([]byte, MaxNotice+1)...))
	f.Add([]byte{0, 0, 0})
	f.Fuzz(func(t *testing.T, input []byte) {
		in := bytes.NewReader(input)
		kind, body, err := readNotice(in)
		require.LessOrEqual(t, cap(body), MaxNotice)
		size := -1
		if len(input) >= 3 && slices.Contains([]byte{goodbye, failure, superseded, status, welcome, leftOut}, input[0]) {
			size = int(input[1]) + 256*int(input[2])
		}
		if size < 0 || size > MaxNotice || 3+size > len(input) {
			require.Error(t, err)
			return
		}
		require.NoError(t, err)
		require.Equal(t, input[0], kind)
		require.Equal(t, input[3:3+size], body)
		require.Equal(t, len(input)-3-size, in.Len())
	})
}
