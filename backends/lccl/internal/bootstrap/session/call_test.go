package session

import (
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends/lccl/internal/auth"
)

func TestWhatAFailedCallSaysOfTheRank(t *testing.T) {
	failed := func(op string, errno syscall.Errno) error {
		return &net.OpError{Op: op, Net: "tcp", Err: os.NewSyscallError(op, errno)}
	}
	for name, c := range map[string]struct {
		connected bool
		err       error
		want      Unreachable
	}{
		"no listener":              {false, failed("connect", syscall.ECONNREFUSED), Unreachable{Rejected: true}},
		"reset during the dial":    {false, failed("connect", syscall.ECONNRESET), Unreachable{Rejected: true, hungUp: true}},
		"reset in the handshake":   {true, failed("read", syscall.ECONNRESET), Unreachable{Rejected: true, hungUp: true}},
		"closed in the handshake":  {true, io.EOF, Unreachable{Rejected: true, hungUp: true}},
		"silence during the dial":  {false, failed("connect", syscall.ETIMEDOUT), Unreachable{}},
		"silence in the handshake": {true, failed("read", syscall.ETIMEDOUT), Unreachable{}},
		"no route":                 {false, failed("connect", syscall.EHOSTUNREACH), Unreachable{}},
		"another release":          {true, errOtherProtocol, Unreachable{Rejected: true}},
		"another secret":           {true, auth.ErrStranger, Unreachable{Rejected: true}},
	} {
		t.Run(name, func(t *testing.T) {
			verdict := func(decoy bool) (u Unreachable) {
				u.add(netip.MustParseAddrPort("127.0.0.1:1"), decoy, c.connected, c.err)
				u.tried = nil
				return u
			}
			assert.Equal(t, c.want, verdict(false))
			assert.Zero(t, verdict(true), "a decoy says nothing about the rank")
		})
	}
}
