package ofi

import (
	"time"

	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/stream"
)

// An Endpoint is a [transport.Endpoint] over a Node's streams.
type Endpoint struct {
	stream.Endpoint
	node    *Node
	manner  spin.Manner
	changed chan struct{} // holds a token if the streams are worth trying again
}

// NewEndpoint returns an Endpoint.
func NewEndpoint(node *Node, manner spin.Manner, probe func() error, probeEvery time.Duration) *Endpoint {
	e := &Endpoint{node: node, manner: manner, changed: make(chan struct{}, 1)}
	e.Medium, e.Probe, e.ProbeEvery = medium{e}, probe, probeEvery
	e.Open = func(peer int, tag transport.Tag) stream.Conn { return node.Stream(peer, Channel(tag)) }
	return e
}

// Changed is for the Node's [Handler.Changed], on the channels of collectives.
func (e *Endpoint) Changed() { notify(e.changed) }

// RoundTrip implements [transport.Endpoint]. libfabric measures none.
func (e *Endpoint) RoundTrip() time.Duration { return 0 }

// A medium is a [stream.Medium].
type medium struct{ *Endpoint }

func (m medium) Prepare()                   { m.Poll() }
func (m medium) Ring()                      { m.Changed() }
func (m medium) Spin(p *spin.Patience) bool { return m.manner.Poll(p, m.Poll) }

// Poll also reports what the Node's goroutine has found.
func (m medium) Poll() bool {
	polled := len(m.changed) == 0 && m.node.Poll()
	select {
	case <-m.changed:
		return true
	default:
		return polled
	}
}

func (m medium) Attend(stalled time.Duration) {
	if stalled >= m.ProbeEvery {
		for conn := range m.Busy {
			m.node.handler.Attend(conn.(*Stream).Peer)
		}
	}
}

func (m medium) Sleep(nap, _ time.Duration) {
	m.node.Sleep(nap, func(d time.Duration) { await(m.changed, d) })
}
