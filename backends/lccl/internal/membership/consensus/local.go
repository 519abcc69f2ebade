package consensus

import (
	"context"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/internal/poll"
)

// Ranks that are all on one host have no port. Each opens a Unix socket when it comes to an agreement.

// ListenLocally lets the ranks of this host call p, until the server is closed, which must be after p is.
func (p *Acceptor) ListenLocally(secret auth.Secret) (*auth.Server, error) {
	return listenLocally(secret, p.rank, p.Answer)
}

func listenLocally(secret auth.Secret, rank int, answer func(int, io.ReadWriteCloser)) (*auth.Server, error) {
	server, err := auth.ListenLocally(secret, secret.LocalAddress("shrink", rank), func(from int, conn auth.Local) { answer(from, conn) })
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, []int{rank}, "listening for the other ranks: %v", err)
	}
	return server, nil
}

// ErrEnded is the error of a call to a rank that has died or left.
var ErrEnded = errors.New("the rank has ended")

// CallLocally is a [Plan]'s Call for ranks of one host. Ended says whether peer has died or left.
func (p *Acceptor) CallLocally(ctx context.Context, secret auth.Secret, peer int, ended func() bool) (
	conn io.ReadWriteCloser, err error,
) {
	err = poll.Until(ctx, func() (bool, error) {
		hadEnded := ended() // first, as a rank that leaves with a verdict goes on listening
		switch local, err := auth.DialLocally(ctx, secret, secret.LocalAddress("shrink", peer), p.rank); {
		case err == nil:
			conn = local
		case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
			return false, backends.Faultf(backends.ErrSystem, []int{p.rank}, "calling rank %d: %v", peer, err)
		case hadEnded && (errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, auth.ErrStranger)):
			return false, ErrEnded
		}
		return conn != nil, nil
	})
	return conn, err
}
