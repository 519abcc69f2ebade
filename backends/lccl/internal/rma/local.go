package rma

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
)

// Registered memory cannot be mapped, so the ranks of one host reach it through Unix sockets.

// ListenLocally serves the ranks of this host until the server is closed.
func (x *Exchange) ListenLocally(secret auth.Secret) (*auth.Server, error) {
	server, err := auth.ListenLocally(secret, secret.LocalAddress("windows", x.rank), func(from int, conn auth.Local) { x.Serve(from, conn) })
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "listening for the host's ranks: %v", err)
	}
	server.OnStarved(func(err error) {
		_ = x.network.Fail(backends.Faultf(backends.ErrSystem, []int{x.rank}, "rank %d cannot take a call: %v", x.rank, err))
	})
	return server, nil
}

// DialLocally is [Network.Dial] for a rank of this host, which has begun to listen.
func (x *Exchange) DialLocally(ctx context.Context, secret auth.Secret, peer int) (Conn, error) {
	switch conn, err := auth.DialLocally(ctx, secret, secret.LocalAddress("windows", peer), x.rank); {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil, errors.Is(err, unix.ECONNREFUSED), errors.Is(err, auth.ErrStranger):
		return nil, err
	default:
		return nil, backends.Faultf(backends.ErrSystem, []int{x.rank}, "rank %d cannot call rank %d: %v", x.rank, peer, err)
	}
}
