package auth

import (
	"context"
	"crypto/hmac"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"lccl/internal/descriptors"
	"lccl/internal/poll"
)

// The ranks of a host call each other on abstract Unix sockets. Only members can work out a name
// before it is in use, but from then on anyone can read it in /proc/net/unix, so it proves nothing.
// The caller therefore sends its rank and a token, and the listener, having checked that, answers
// with another. Both are derived from the secret, and are good for that one socket.
//
// Only the two ends of a Unix socket see its bytes, so a challenge would add nothing, and a TLS
// handshake would add most of a millisecond for each rank of a new group. One gap is left, which
// neither would close, since descriptors and data pass outside any encryption: if a name is listened
// at a second time, a process of this host that holds it in between can pass on what a caller sends.

// LocalAddress returns that of rank's socket for a purpose.
func (s Secret) LocalAddress(purpose string, rank int) *net.UnixAddr {
	name := s.Derive(purpose, binary.AppendVarint(nil, int64(rank)))[:16]
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@lccl-%x", name)}
}

// token is what one side sends in a call from a rank to address.
func (s Secret) token(side string, address *net.UnixAddr, from uint32) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, from), s.Derive(side, fmt.Append(nil, Version, address, from))...)
}

const tokenSize = 4 + len(Secret{})

// A Local is a connection to a member on this host.
type Local struct{ *net.UnixConn }

// Close never fails.
func (c Local) Close() error {
	Close(c.UnixConn)
	return nil
}

// ListenLocally hands serve each call that a member makes to address, on a goroutine that [Server.Close] waits for.
func ListenLocally(s Secret, address *net.UnixAddr, serve func(from int, conn Local)) (*Server, error) {
	listener, err := net.ListenUnix("unix", address)
	if err != nil {
		return nil, err
	}
	return Open(listener, func(conn Conn) func() {
		token := make([]byte, tokenSize)
		_, err := io.ReadFull(conn, token)
		from := binary.LittleEndian.Uint32(token)
		if err != nil || !hmac.Equal(token, s.token("caller", address, from)) {
			return nil
		}
		if _, err := conn.Write(s.token("listener", address, from)); err != nil {
			return nil
		}
		return func() { serve(int(from), Local{conn.(*net.UnixConn)}) }
	}), nil
}

// DialLocally calls address as rank from. It waits for a listener that is paused or busy, until ctx
// ends. Its error is ECONNREFUSED if there is none, and [ErrStranger] if that is not a member.
func DialLocally(ctx context.Context, s Secret, address *net.UnixAddr, from int) (conn Local, err error) {
	err = poll.Until(ctx, func() (bool, error) {
		if conn.UnixConn, err = net.DialUnix("unix", nil, address); errors.Is(err, unix.EAGAIN) { // its backlog is full
			return false, nil
		} else if err != nil {
			return false, err
		}
		descriptors.OpenedConn(conn)
		token := make([]byte, tokenSize)
		err := During(ctx, conn, func() (err error) {
			if _, err = conn.Write(s.token("caller", address, uint32(from))); err == nil {
				_, err = io.ReadFull(conn, token)
			}
			return err
		})
		if err == nil && hmac.Equal(token, s.token("listener", address, uint32(from))) {
			return true, nil
		}
		if _ = conn.Close(); err == nil {
			return false, ErrStranger
		}
		return false, nil // the listener hangs up on a caller that was paused for too long
	})
	return conn, err
}

// During runs f, which blocks on conn, until ctx ends. After an error conn is of no more use.
func During(ctx context.Context, conn net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) }) // fails only if conn is closed
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}
