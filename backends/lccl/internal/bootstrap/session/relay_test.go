package session

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// A relay passes connections on, and records what the callers send.
type relay struct {
	t *testing.T

	mu    sync.Mutex
	heard [][]byte
	// answers counts the times that a callee has spoken after its caller.
	answers int
	asked   bool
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
	r.mu.Lock()
	i := len(r.heard)
	r.heard = append(r.heard, nil)
	r.mu.Unlock()
	var back sync.WaitGroup
	back.Go(func() {
		_, _ = io.Copy(caller, io.TeeReader(callee, writerFunc(func([]byte) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.asked {
				r.answers, r.asked = r.answers+1, false
			}
		})))
		_ = caller.Close()
	})
	_, _ = io.Copy(callee, io.TeeReader(caller, writerFunc(func(b []byte) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.heard[i], r.asked = append(r.heard[i], b...), true
	})))
	_ = callee.Close()
	back.Wait()
}
