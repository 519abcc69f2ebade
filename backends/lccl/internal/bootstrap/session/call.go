package session

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/internal/descriptors"
)

const (
	// stagger is the head start that an address has over the next.
	stagger = 100 * time.Millisecond
	// answeredStagger replaces it once someone has picked up, who is most likely the rank, and busy.
	answeredStagger = time.Second
	// connectTime outlasts three lost SYNs.
	connectTime = 10 * time.Second
	// redials bounds the calls to a rank that hangs up promptly, as one that has left does.
	// Hanging up later means that the handshake ran out of time: one of us was paused, or busy.
	redials  = 3
	promptly = 2 * time.Second
)

// An Unreachable is the error of a call. It lists the addresses that were tried.
type Unreachable struct {
	// Rejected is set if the rank's host answered, but not the rank: no one was listening, or a stranger
	// was, or the handshake was cut short. The rank has gone, or a firewall rejects the call.
	Rejected bool
	// Exhausted is set if this process is out of descriptors.
	Exhausted bool

	tried []string
	// hungUp is set if someone was listening, but did not finish the handshake.
	hungUp bool
}

func (u *Unreachable) Error() string { return "tried " + strings.Join(u.tried, ", ") }

// add records an attempt. What happens at a decoy, an address that leads back to this machine
// although the rank is on another, says nothing about the rank.
func (u *Unreachable) add(address netip.AddrPort, decoy, connected bool, err error) {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	u.tried = append(u.tried, fmt.Sprintf("%v (%v)", address, err))
	// A listener that closes resets the calls in its queue, and that can come before the dial has returned.
	answered := !decoy && (connected || errors.Is(err, syscall.ECONNRESET)) && !IsSilence(err)
	u.hungUp = u.hungUp || answered && !errors.Is(err, auth.ErrStranger) && !errors.Is(err, errOtherProtocol)
	u.Rejected = u.Rejected || answered || !decoy && errors.Is(err, syscall.ECONNREFUSED)
	u.Exhausted = u.Exhausted || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// turns bounds the calls that this process is making. Thousands of handshakes
// at once would share the processors until all had run out of time.
var turns = make(chan struct{}, 128)

// turnTime is the longest that a call keeps its turn, so that a paused rank holds up no other.
const turnTime = time.Second

// takeTurn waits for a turn, or until ctx ends.
func takeTurn(ctx context.Context) (done func()) {
	select {
	case turns <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	timer := time.AfterFunc(turnTime, func() { <-turns })
	return func() {
		if timer.Stop() {
			<-turns
		}
	}
}

// Call returns a connection that peer has accepted for purpose, or an [Unreachable]. It comes after [Port.Start].
func (p *Port) Call(ctx context.Context, peer int, purpose uint32) (*Conn, error) {
	defer takeTurn(ctx)()
	for attempt := 0; ; {
		began := time.Now()
		conn, failure := p.race(ctx, peer)
		if conn != nil {
			err := auth.During(ctx, conn.Socket, func() error { return p.greet(conn, purpose) })
			if err == nil {
				return conn, nil
			}
			failure.add(conn.RemoteAddr().(*net.TCPAddr).AddrPort(), false, true, err)
			_ = conn.Close()
		}
		if time.Since(began) < promptly {
			attempt++
		}
		if !failure.hungUp || attempt == redials || ctx.Err() != nil {
			return nil, failure
		}
	}
}

// race tries peer's addresses, each soon after the last, and keeps the first that proves itself.
func (p *Port) race(ctx context.Context, peer int) (winner *Conn, failure *Unreachable) {
	type outcome struct {
		address   netip.AddrPort
		conn      *Conn
		connected bool
		err       error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	addresses, outcomes, failure := ranked(p.contacts[peer], p.ours), make(chan outcome), new(Unreachable)
	elsewhere := len(addresses) > 0 && !isOurs(addresses[0], p.ours)
	for running := 0; running > 0 || len(addresses) > 0; {
		var next <-chan time.Time
		if len(addresses) > 0 {
			headStart := time.NewTimer(stagger)
			go func(o outcome) {
				o.conn, o.err = p.dial(ctx, o.address, peer, func() {
					o.connected = true
					headStart.Reset(answeredStagger)
				})
				outcomes <- o
			}(outcome{address: addresses[0]})
			addresses, next = addresses[1:], headStart.C
			running++
		}
		select {
		case <-next:
		case o := <-outcomes:
			switch running--; {
			case o.err != nil:
				failure.add(o.address, elsewhere && isOurs(o.address, p.ours), o.connected, o.err)
			case winner == nil:
				winner, addresses = o.conn, nil
				cancel()
			default:
				_ = o.conn.Close()
			}
		}
	}
	return winner, failure
}

// errOtherProtocol is a handshake that failed over [Port.protocol], or because the other end does not speak TLS.
var errOtherProtocol = errors.New("the other end is not that rank, or has another release of lccl or another LCCL_TLS")

func (p *Port) dial(ctx context.Context, address netip.AddrPort, peer int, connected func()) (*Conn, error) {
	dialer := net.Dialer{Timeout: min(connectTime, p.Silence)}
	socket, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, address)
	if err != nil {
		return nil, err
	}
	connected()
	descriptors.OpenedConn(socket)
	config := p.tls.Clone()
	config.NextProtos = p.protocol(peer)
	conn := p.newConn(socket, tls.Client, config)
	if err = auth.During(ctx, socket, conn.Conn.(*tls.Conn).Handshake); err == nil {
		return conn, nil
	}
	_ = conn.Close()
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" || errors.As(err, new(tls.RecordHeaderError)) {
		err = errOtherProtocol
	}
	return nil, err
}
