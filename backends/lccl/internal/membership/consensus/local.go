package consensus

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/internal/descriptors"
	"lccl/internal/poll"
)

// Ranks that are all on one host have no port. Each opens a Unix socket when it comes to an agreement.

// ListenLocally lets the ranks of this host call p, until the server is closed, which must be after p is.
func (p *Acceptor) ListenLocally(secret auth.Secret) (*auth.Server, error) {
	return listenLocally(secret, p.rank, p.size, p.Answer)
}

func listenLocally(secret auth.Secret, rank, size int, answer func(int, io.ReadWriteCloser)) (*auth.Server, error) {
	listener, err := net.ListenUnix("unix", secret.LocalAddress("shrink", rank))
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, []int{rank}, "listening for the other ranks: %v", err)
	}
	return auth.Open(listener, func(conn auth.Conn) func() {
		greeting, err := auth.Accept(conn, secret, rank, size, nil)
		if err != nil {
			return nil
		}
		return func() { answer(greeting.From, auth.Owned{Conn: conn}) }
	}), nil
}

// ErrEnded is the error of a call to a rank that has died or left.
var ErrEnded = errors.New("the rank has ended")

// CallLocally is a [Plan]'s Call for ranks of one host. Ended says whether peer has died or left.
func (p *Acceptor) CallLocally(ctx context.Context, secret auth.Secret, peer int, ended func() bool) (
	conn io.ReadWriteCloser, err error,
) {
	err = poll.Until(ctx, func() (bool, error) {
		hadEnded := ended() // first, as a rank that leaves with a verdict goes on listening
		raw, err := net.DialUnix("unix", nil, secret.LocalAddress("shrink", peer))
		switch {
		case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
			return false, backends.Faultf(backends.ErrSystem, []int{p.rank}, "calling rank %d: %v", peer, err)
		case hadEnded && errors.Is(err, unix.ECONNREFUSED):
			return false, ErrEnded
		case err != nil:
			return false, nil
		}
		descriptors.OpenedConn(raw)
		stop := context.AfterFunc(ctx, func() { _ = raw.SetDeadline(time.Unix(1, 0)) })
		if err = auth.Dial(raw, secret, auth.Greeting{From: p.rank, To: peer}, nil); stop() && err == nil {
			conn = auth.Owned{Conn: raw}
			return true, nil
		}
		if auth.Close(raw); hadEnded && errors.Is(err, auth.ErrStranger) {
			return false, ErrEnded
		}
		return false, nil
	})
	return conn, err
}
