package session

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"

	"lccl/backends/lccl/internal/auth"
)

// An Unreachable is the error of a call. It lists the addresses that were tried.
type Unreachable struct {
	// Rejected is set if the rank's host answered, but not the rank: no one was listening, or a stranger
	// was, or the handshake was cut short. The rank has gone, or a firewall rejects the call.
	Rejected bool
	// Exhausted is set if this process is out of descriptors.
	Exhausted bool
	// ReachedBefore is set if this process has called the rank's before, in any group. So its addresses are right.
	ReachedBefore bool

	tried []string
	// hungUp is set if someone was listening, but did not finish the handshake.
	hungUp bool
}

// IsExhaustion reports whether err is that of a call for which this process had no descriptor.
func IsExhaustion(err error) bool {
	call, failed := errors.AsType[*Unreachable](err)
	return failed && call.Exhausted
}

// mostListed keeps an error short enough to be passed to the other ranks whole.
const mostListed = 8

func (u *Unreachable) Error() string {
	text := "tried " + strings.Join(u.tried[:min(len(u.tried), mostListed)], ", ")
	switch more := len(u.tried) - mostListed; {
	case len(u.tried) == 0:
		text = "none of its addresses is on a link of this host"
	case more > 0:
		text += fmt.Sprintf(" and %d more", more)
	}
	if u.Exhausted {
		return text
	}
	return text + "; a firewall may be in the way, and LCCL_PORTS chooses the ports to open in it"
}

// add records an attempt. What happens at a decoy, an address that leads back to this machine
// although the rank is on another, says nothing about the rank.
func (u *Unreachable) add(where fmt.Stringer, decoy, connected bool, err error) {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	u.tried = append(u.tried, fmt.Sprintf("%v (%v)", where, err))
	// A listener that closes resets the calls in its queue, and that can come before the dial has returned.
	answered := !decoy && (connected || errors.Is(err, syscall.ECONNRESET)) && !IsSilence(err)
	u.hungUp = u.hungUp || answered && !errors.Is(err, auth.ErrStranger) && !errors.Is(err, errOtherProtocol)
	u.Rejected = u.Rejected || answered || !decoy && errors.Is(err, syscall.ECONNREFUSED)
	u.Exhausted = u.Exhausted || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

var errNoAnswer = errors.New("no answer yet")

// noteAnswer says that peer's host has picked up, so that only the rank can be keeping a call waiting.
func (p *Port) noteAnswer(peer int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.failures, peer)
}

// Unreached returns why calls to peer are failing, or where one is waiting for an answer. It is for the error
// of a wait that is about to time out. It returns nil if peer's host has answered since the last failure.
func (p *Port) Unreached(peer int) error {
	p.mu.Lock()
	failure, unreached := p.failures[peer]
	p.mu.Unlock()
	if !unreached {
		return nil
	}
	if failure == nil {
		failure = new(Unreachable)
		for _, r := range p.routesTo(peer, false) {
			failure.add(r, false, false, errNoAnswer)
		}
	}
	return failure
}
