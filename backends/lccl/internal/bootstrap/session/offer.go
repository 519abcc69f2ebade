package session

import (
	"context"
	"io"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/internal/poll"
)

// offerSpares keeps a spare with rank from spareDelay on, until rank calls. It does nothing if rank has just called.
func (p *Port) offerSpares(rank int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.peer(rank)
	if len(p.Callers) == 0 || p.ctx.Err() != nil || r.stopOffers != nil || time.Since(r.calledAt) < spareDelay {
		return
	}
	pause := spareDelay
	if r.history.needsSpare.Load() {
		pause = 0
	}
	ctx, cancel := context.WithCancel(p.ctx)
	r.stopOffers = cancel
	p.running.Go(func() {
		p.keepOffering(ctx, rank, pause)
		p.mu.Lock()
		defer p.mu.Unlock()
		if ctx.Err() == nil {
			r.stopOffers = nil
		}
		cancel()
	})
}

// keepOffering starts after pause. It ends with ctx, or when rank has refused for so long that it must have left.
func (p *Port) keepOffering(ctx context.Context, rank int, pause time.Duration) {
	for lastHope := time.Now(); time.Since(lastHope) < p.Silence+spareTime; {
		if !poll.Sleep(ctx, pause) {
			return
		}
		done := takeTurn(ctx)
		conn, _, failure := p.race(ctx, rank, p.routesTo(rank, false), false)
		switch done(); {
		case conn == nil:
			pause = min(max(2*pause, leastSparePause), mostSparePause)
		case p.offer(ctx, rank, conn):
			pause = 0
		default:
			pause = leastSparePause
		}
		if !failure.Rejected {
			lastHope = time.Now()
		}
	}
}

// offer makes conn a spare, waits until rank has called on it or it has broken, and reports which.
func (p *Port) offer(ctx context.Context, rank int, conn *Conn) (used bool) {
	var g greeting
	err := auth.During(ctx, conn.Socket, func() error {
		if err := p.writeGreeting(conn, greeting{Spare: true}); err != nil {
			return err
		}
		if _, err := io.CopyN(conn, conn, 1); err != nil { // the peer's test
			return err
		}
		g, used = p.readGreeting(conn)
		return nil
	})
	if err != nil || !used || int(g.From) != rank {
		_ = conn.Close()
		return false
	}
	p.handOut(g, conn)
	if p.noteSpareUsed(rank) {
		for other := range p.Size {
			if routes := p.host.routesTo(p.Contact(other)); len(routes) > 0 && !routes[0].own { // it is on another machine
				p.offerSpares(other)
			}
		}
	}
	return true
}

// hasCalled notes that this rank can call rank's addresses, and has done so for purpose.
func (p *Port) hasCalled(rank int, purpose uint32) {
	p.mu.Lock()
	r := p.peer(rank)
	if r.called == nil {
		r.called = map[uint32]bool{}
	}
	again := r.called[purpose]
	if r.called[purpose] = true; r.spare != nil && !r.testing {
		r.setSpare(nil) // which rank has stopped offering
	}
	p.mu.Unlock()
	if again {
		p.offerSpares(rank)
	}
}
