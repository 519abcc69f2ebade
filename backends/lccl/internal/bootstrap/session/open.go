package session

import (
	"context"
	"net/netip"
	"time"
)

// Listen returns a port that can be called at [Port.Addresses]. Callers wait until [Port.Start].
func Listen(o Options) (p *Port, err error) {
	p = &Port{Options: o, started: make(chan struct{}), peers: map[int]*peer{}, failures: map[int]*Unreachable{}}
	p.name, p.Parent = p.nameOf(o.Rank), nil // a child must not keep its parent in memory
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if o.Parent != nil {
		err = p.inherit(o.Parent)
	} else {
		err = p.chooseAndListen()
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Port) chooseAndListen() error {
	all, err := localAddresses()
	if err != nil {
		return err
	}
	if p.tls, err = p.Secret.TLS(); err != nil {
		return err
	}
	p.host = newHost(all, p.Options)
	chosen, err := p.host.choose(p.Options)
	if err != nil {
		return err
	}
	return p.listen(chosen, p.Interfaces != "" || p.OneMachine)
}

// Start gives the port every rank's Addresses. From then until Close, which waits for them, answer takes over each
// call, on a goroutine of its own, and starved hears, again and again, while the process can take none.
// The caller waits for [Conn.Accept].
func (p *Port) Start(addresses [][]netip.AddrPort, answer func(peer int, purpose uint32, conn *Conn), starved func(error)) {
	p.addresses, p.answer, p.starved, p.startTime = addresses, answer, starved, time.Now()
	close(p.started)
	for _, rank := range p.Callers {
		p.offerSpares(rank)
	}
}

// Close stops taking calls. Connections that were handed out stay open. It may be called again.
func (p *Port) Close() {
	p.mu.Lock()
	p.cancel()
	for _, peer := range p.peers {
		peer.setSpare(nil)
	}
	p.mu.Unlock()
	p.stopListening()
	p.running.Wait()
}
