package network

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"

	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/rma"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/status"
	"lccl/internal/trace"
)

// These are the purposes of the calls between hosts that do not make a link.
const (
	watching  = tcp.FirstService + iota // the connection is to carry this rank's news
	inquiring                           // the caller wants to know how far this rank has come
	surveying                           // the caller has a question for package status
	shrinking                           // the caller is shrinking the clique
)

// Services take the calls that other hosts make to this rank.
type Services struct {
	// Windows takes over what peer has from [Network.Access]. It does not block.
	Windows func(peer int, conn rma.Conn)
	// Drain and ExpectsCalls are those of [tcp.Handler].
	Drain        func(peer int) bool
	ExpectsCalls func() bool
	// Shrink takes over one that peer made with [Network.CallToShrink], even after Close.
	Shrink func(peer int, conn io.ReadWriteCloser)
}

func (h handler) Serve(peer int, service tcp.Purpose, conn *session.Conn) {
	switch {
	case service > shrinking || service != shrinking && service != watching && h.Leaving():
		_ = conn.Close()
	case !conn.Accept():
	case service == watching:
		h.AddWatcher(peer, conn)
	case service == inquiring:
		_, _ = conn.Write(h.network.Progress.Status()) // an error is left for the caller to find
		_ = conn.Close()
	case service == surveying:
		status.Serve(conn)
	default:
		h.services.Shrink(peer, conn)
	}
}

// CallForStatus is that of [status.Network].
func (n *Network) CallForStatus(ctx context.Context, peer int) (net.Conn, *trace.Silence) {
	if n.Watcher.IsAway(peer) {
		return nil, &trace.Silence{Reason: trace.Gone}
	}
	conn, err := n.Node.Call(ctx, peer, uint32(surveying))
	if err == nil {
		return conn, nil
	}
	if failure, ok := errors.AsType[*session.Unreachable](err); ok && failure.Rejected && ctx.Err() != nil {
		return nil, &trace.Silence{Reason: trace.Unanswered, Detail: "its host does, so it may be stopped"}
	}
	return nil, &trace.Silence{Reason: trace.Unreachable, Detail: err.Error()}
}

// Links is that of [status.Network].
func (n *Network) Links() (links []status.Link) {
	if n.Node == nil {
		return nil
	}
	all := n.carrier().traffic()
	slices.SortFunc(all, func(a, b transport.Traffic) int { return cmp.Compare(a.Peer, b.Peer) })
	for i, t := range all {
		if i == 0 || t.Peer != all[i-1].Peer {
			links = append(links, status.Link{Peer: t.Peer})
		}
		l := &links[len(links)-1]
		l.Sent, l.Received = l.Sent+t.Sent, l.Received+t.Received
		l.RoundTrip, l.Reconnections = max(l.RoundTrip, t.RoundTrip), l.Reconnections+t.Reconnections
	}
	return links
}
