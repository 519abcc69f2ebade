package rma

import (
	"context"
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/internal/descriptors"
	"lccl/internal/poll"
)

// Registered memory cannot be mapped, so the ranks of one host reach it through Unix sockets.

// ListenLocally serves the ranks of this host until the server is closed.
func (x *Exchange) ListenLocally(secret auth.Secret) (*auth.Server, error) {
	listener, err := net.ListenUnix("unix", secret.LocalAddress("windows", x.rank))
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "listening for the host's ranks: %v", err)
	}
	server := auth.Open(listener, func(conn auth.Conn) func() {
		greeting, err := auth.Accept(conn, secret, x.rank, x.size, nil)
		if err != nil {
			return nil
		}
		// A caller that was too slow hears nothing, and calls again.
		if _, err := conn.Write([]byte{0}); err != nil {
			return nil
		}
		return func() { x.Serve(greeting.From, auth.Owned{Conn: conn}) }
	})
	server.OnStarved(func(err error) {
		_ = x.network.Fail(backends.Faultf(backends.ErrSystem, []int{x.rank}, "rank %d cannot take a call: %v", x.rank, err))
	})
	return server, nil
}

// DialLocally is [Network.Dial] for a rank of this host, which has begun to listen.
func (x *Exchange) DialLocally(ctx context.Context, secret auth.Secret, peer int) (conn Conn, err error) {
	err = poll.Until(ctx, func() (bool, error) {
		raw, err := net.DialUnix("unix", nil, secret.LocalAddress("windows", peer))
		switch {
		case errors.Is(err, unix.ECONNREFUSED):
			return false, err
		case errors.Is(err, unix.EAGAIN): // its backlog is full
			return false, nil
		case err != nil:
			return false, backends.Faultf(backends.ErrSystem, []int{x.rank}, "rank %d cannot call rank %d: %v", x.rank, peer, err)
		}
		descriptors.OpenedConn(raw)
		stop := context.AfterFunc(ctx, func() { _ = raw.SetDeadline(time.Unix(1, 0)) })
		if err = auth.Dial(raw, secret, auth.Greeting{From: x.rank, To: peer}, nil); err == nil {
			_, err = raw.Read(make([]byte, 1))
		}
		if stop() && err == nil {
			conn = auth.Owned{Conn: raw}
			return true, nil
		}
		if auth.Close(raw); errors.Is(err, auth.ErrStranger) {
			return false, err
		}
		return false, nil
	})
	return conn, err
}
