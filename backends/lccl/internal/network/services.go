package network

import (
	"context"
	"errors"
	"io"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/transport/tcp"
)

// These are the purposes of the calls between hosts that do not make a link.
const (
	watching  = tcp.FirstService + iota // the connection is to carry this rank's news
	inquiring                           // the caller wants to know how far this rank has come
	accessing                           // the caller uses this rank's windows
	shrinking                           // the caller is shrinking the clique
)

// Services take the calls that other hosts make to this rank.
type Services struct {
	// Windows takes over a connection that peer made with [Network.Access]. It does not block.
	Windows func(peer int, conn rma.Conn)
	Drain   func(peer int) bool
	// Shrink takes over one that peer made with [Network.CallToShrink], even after Close.
	Shrink func(peer int, conn io.ReadWriteCloser)
}

// Access connects to peer's windows. Its error is for [membership.Watcher.Explain].
func (n *Network) Access(ctx context.Context, peer int) (rma.Conn, error) {
	conn, err := n.Node.Call(ctx, peer, uint32(accessing))
	if err != nil {
		return nil, err
	}
	conn.AllowSlowReader()
	return conn, nil
}

// CallToShrink works after a failure. Its error is a fault, which says nothing of whether peer is alive.
func (n *Network) CallToShrink(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
	conn, err := n.Node.Call(ctx, peer, uint32(shrinking))
	if err != nil {
		return nil, n.Watcher.CannotReach(peer, err)
	}
	return conn, nil
}

// events is [membership.Events].
type events struct{ network *Network }

func (e events) Failed(cause error) {
	if !errors.Is(cause, backends.ErrDied) {
		_ = e.network.Health.Check() // a death on this host is the better cause
	}
	_ = e.network.Fail(cause)
}

func (e events) Reported(report []byte) { e.network.Health.Heard(report) }

// WatchEnded wakes a receive from any rank, which may have no one left to wait for.
func (e events) WatchEnded() { e.network.Nudge() }

// A caller is a [membership.Network].
type caller struct{ node *tcp.Node }

func (c caller) Watch(ctx context.Context, peer int) (io.ReadCloser, error) {
	return c.node.Call(ctx, peer, uint32(watching))
}

func (c caller) Inquire(ctx context.Context, peer int) (io.ReadCloser, error) {
	return c.node.Call(ctx, peer, uint32(inquiring))
}

// A handler is a [tcp.Handler].
type handler struct {
	events
	*membership.Watcher
	services Services
}

func (h handler) Changed(purpose tcp.Purpose) {
	if purpose == tcp.Messages {
		h.network.Nudge()
	} else {
		h.network.Wake()
	}
}

func (h handler) Drain(peer int) bool { return h.services.Drain(peer) }

func (h handler) Serve(peer int, service tcp.Purpose, conn *session.Conn) {
	switch {
	case service > shrinking || service != shrinking && h.Leaving():
		_ = conn.Close()
	case !conn.Accept():
	case service == watching:
		h.AddWatcher(peer, conn)
	case service == inquiring:
		_, _ = conn.Write(h.network.Progress.Status()) // an error is left for the caller to find
		_ = conn.Close()
	case service == accessing:
		conn.AllowSlowReader()
		h.services.Windows(peer, conn)
	default:
		h.services.Shrink(peer, conn)
	}
}
