package network

import (
	"errors"
	"fmt"
	"os"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/membership"
	"lccl/backends/lccl/internal/transport/tcp"
)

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
// On a fabric, a collective has no link of its own to tell it either.
func (e events) WatchEnded() {
	e.network.Nudge()
	e.network.Wake()
}

// A handler is a [tcp.Handler].
type handler struct {
	events
	*membership.Watcher
	services Services
}

func (h handler) Changed(purpose tcp.Purpose) {
	switch purpose {
	case tcp.Messages:
		h.network.Nudge()
	case tcp.Collectives:
		h.network.Wake()
	}
}

func (h handler) Drain(peer int) bool { return h.services.Drain(peer) }

func (h handler) ExpectsCalls() bool { return h.services.ExpectsCalls() }

func (h handler) Accessed(peer int, p *tcp.Pipe) { h.services.Windows(peer, p) }

// warnAfter is how long an operation waits for a silent host before the user is told.
const warnAfter = 10 * time.Second

func (h handler) Unanswered(peer int, d time.Duration, sign error) {
	n := h.network
	if limit := n.Node.Silence; d >= warnAfter && d < limit && n.isFirstWarning(n.Placement.Host[peer], d) {
		fmt.Fprintf(os.Stderr, "lccl: rank %d is waiting for rank %d, but %s has not answered for %v: %v. It gives up after %v (LCCL_HEARTBEAT_TIMEOUT)\n",
			n.Rank, peer, h.HostOf(peer), warnAfter, sign, limit)
	}
	h.Watcher.Unanswered(peer, d, sign)
}

// isFirstWarning reports whether the user has yet to be told that host has been silent for the last d.
func (n *Network) isFirstWarning(host int, d time.Duration) bool {
	last, warned := n.warned.Swap(host, time.Now())
	return !warned || time.Since(last.(time.Time)) > d
}
