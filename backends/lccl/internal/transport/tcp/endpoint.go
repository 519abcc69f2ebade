package tcp

import (
	"time"

	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/eventfd"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/backends/lccl/internal/transport/stripe"
)

// distant is the round trip beside which waking from a sleep costs nothing, so that polling only takes a core from the program.
const distant = 500 * time.Microsecond

// An Endpoint is a [transport.Endpoint] over a Node's links for [Collectives]. Each tag has links of its
// own, so that TCP's window is all the flow control there is, and no stream can hold up another.
type Endpoint struct {
	stream.Endpoint
	// Limits are those of each stream. They are set before any is used.
	Limits stripe.Limits
	// Distance is the round trip to other hosts, once that is known.
	Distance time.Duration

	node   *Node
	manner spin.Manner
	event  *eventfd.Event
	links  []*Link // scratch
}

// NewEndpoint returns an Endpoint, which must be closed. Its Wake is also for the Node's [Handler.Changed].
func NewEndpoint(node *Node, manner spin.Manner, probe func() error, probeEvery time.Duration) (*Endpoint, error) {
	event, err := eventfd.New()
	if err != nil {
		return nil, err
	}
	e := &Endpoint{node: node, manner: manner, event: event}
	e.Medium, e.Probe, e.ProbeEvery = medium{e}, probe, probeEvery
	e.Open = func(peer int, tag transport.Tag) stream.Conn {
		return node.Stream(peer, Collectives, int(tag), e.Limits)
	}
	return e, nil
}

// Close lets go of the buffers that are posted. No other call may be running or follow.
func (e *Endpoint) Close() {
	e.event.Close()
	e.Queues = stream.Queues{}
}

// RoundTrip implements [transport.Endpoint].
func (e *Endpoint) RoundTrip() (longest time.Duration) {
	for _, l := range e.node.Links(nil, Collectives) {
		longest = max(longest, l.Stats().LeastRoundTrip)
	}
	return longest
}

// A medium is a [stream.Medium].
type medium struct{ *Endpoint }

func (m medium) Poll() bool { return false }
func (m medium) Ring()      { m.event.Signal() }

// Prepare forgets what the links wanted before the last try.
func (m medium) Prepare() { m.watch() }

// Spin asks the kernel about the sockets rather than reading them, which would lock out what is arriving.
func (m medium) Spin(p *spin.Patience) bool {
	if m.Distance > distant {
		return false
	}
	m.watch()
	return m.manner.Poll(p, func() bool { return m.event.Wait(0) })
}

func (m medium) Attend(time.Duration) {
	for conn := range m.Busy {
		Attend(conn.(*stripe.Stream))
	}
}

func (m medium) Sleep(nap, stalled time.Duration) {
	if m.watch() {
		// Acknowledgements that have long been missing wait for a late rank, whose own bytes will end the sleep.
		nap = min(nap, max(stripe.RetryEvery, stalled/16))
	}
	m.event.Wait(nap)
}

// watch has the event watch the busy streams, and reports whether any is throttled.
func (e *Endpoint) watch() (throttled bool) {
	e.links = e.links[:0]
	for conn := range e.Busy {
		s := conn.(*stripe.Stream)
		in, out := s.Current()
		throttled = throttled || s.Throttled()
		e.links = append(e.links, in.(*Link), out.(*Link))
	}
	Watch(e.event, e.links)
	return throttled
}
