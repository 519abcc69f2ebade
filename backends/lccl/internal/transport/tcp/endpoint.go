package tcp

import (
	"time"

	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/internal/clock"
)

// passesPerLook is how often a busy Endpoint looks at the clock.
const passesPerLook = 16

// An Endpoint is a [transport.Endpoint] over a Node's links for [Collectives]. The bytes go bare.
type Endpoint struct {
	stream.Queues
	manner     spin.Manner
	probe      func() error
	probeEvery time.Duration
	waiter     *Waiter

	links   []*Link // scratch
	laggard int
}

// NewEndpoint returns an Endpoint, which must be closed. While it waits it
// calls probe, at least every probeEvery and after Wake, and ends with its error.
func NewEndpoint(node *Node, manner spin.Manner, probe func() error, probeEvery time.Duration) (*Endpoint, error) {
	waiter, err := NewWaiter()
	if err != nil {
		return nil, err
	}
	e := &Endpoint{manner: manner, probe: probe, probeEvery: probeEvery, waiter: waiter}
	e.Open = func(peer int) stream.Link { return node.Link(peer, Collectives) }
	return e, nil
}

// Wake ends Progress's sleep. It is for the Node's [Handler.Changed], and any goroutine may call it.
func (e *Endpoint) Wake() { e.waiter.Wake() }

// Close lets go of the buffers that are posted. No other call may be running or follow.
func (e *Endpoint) Close() {
	e.waiter.Close()
	e.Queues = stream.Queues{}
}

// Progress implements [transport.Endpoint].
func (e *Endpoint) Progress(t *transport.Transfer, p *spin.Patience) (bool, error) {
	e.laggard = -1
	for passes := 1; !e.Done(t); passes++ {
		if (passes%passesPerLook == 0 || passes == 2 && p.None()) && p.Left(clock.Now()) <= 0 {
			return false, nil
		}
		if e.Pump() {
			continue
		}
		for e.laggard = range e.Busy {
			break
		}
		if e.manner.Poll(p, e.Pump) {
			continue
		}
		// Trouble is looked for first but reported last: a rank may write, then leave or die.
		trouble := e.probe()
		e.links = e.links[:0]
		for peer, l := range e.Busy {
			link := l.(*Link)
			if e.links = append(e.links, link); trouble == nil && link.Ended() {
				trouble = &transport.LeftError{Peer: peer}
			}
		}
		e.waiter.Watch(e.links) // forgets what the links wanted before this last try
		if e.Pump() {
			continue
		}
		nap := min(p.Left(clock.Now()), e.probeEvery)
		if trouble != nil || nap <= 0 {
			return false, trouble
		}
		e.waiter.Watch(e.links)
		e.waiter.Wait(nap)
	}
	return true, nil
}

// Laggard implements [transport.Endpoint].
func (e *Endpoint) Laggard() int { return e.laggard }
