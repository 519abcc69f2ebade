package session

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/settings"
	"lccl/internal/entropy"
)

// A portName tells a listener which of its ports a call is for. It is the first thing
// that a caller sends. It is no secret and proves nothing, but only members can work it out.
type portName [16]byte

// A listener is a socket on which all the groups of this process take calls.
type listener struct {
	address netip.AddrPort // whose Addr is everywhere, or one of the machine's
	server  *auth.Server
	ports   map[portName]*Port // guarded by listening
}

// everywhere stands for all addresses. Package net takes it to mean those of both families.
var everywhere = netip.IPv4Unspecified()

// listening has the listeners of this process. Each has at least one port.
var listening struct {
	sync.Mutex
	all []*listener
}

// listen has p take calls at chosen, or if only is not set perhaps at other addresses too, and says what it offers.
func (p *Port) listen(chosen []localAddress, only bool) (err error) {
	listening.Lock()
	defer listening.Unlock()
	var shared *listener
	if !only {
		// This fails if another group has the only port on some address. Each address is then tried alone.
		shared, _ = p.listenAt(everywhere)
	}
	for _, a := range chosen {
		l, failure := shared, error(nil)
		if l == nil {
			l, failure = p.listenAt(a.zoned())
		}
		switch {
		case errors.Is(failure, syscall.EADDRINUSE) && len(p.Ports) > 0:
			return backends.Faultf(backends.ErrSystem, []int{p.Rank},
				"LCCL_PORTS is %q, but no such port is free: it needs one for each rank of a host, as in 29600-29699", p.Ports)
		case failure != nil: // such as an interface that has just gone
			err = failure
		default:
			p.own.Addresses = append(p.own.Addresses, netip.AddrPortFrom(a.zoned(), l.address.Port()))
			p.own.Preferences = append(p.own.Preferences, a.preference)
		}
	}
	switch {
	case len(p.own.Addresses) > 0:
		return nil
	case len(p.Ports) > 0:
		return backends.Faultf(backends.ErrSystem, nil, "LCCL_PORTS is %q: %v", p.Ports, err)
	}
	return backends.Faultf(backends.ErrSystem, nil, "%v", err)
}

// listenAt adds p to a listener that takes calls at a, which it opens if there is none.
func (p *Port) listenAt(a netip.Addr) (*listener, error) {
	for _, l := range listening.all {
		serves := l.address.Addr() == a || l.address.Addr() == everywhere
		if serves && p.Ports.Allow(l.address.Port()) && p.join(l) {
			return l, nil
		}
	}
	socket, err := bind(a, p.Ports)
	if err != nil {
		return nil, err
	}
	l := &listener{address: netip.AddrPortFrom(a, socket.Addr().(*net.TCPAddr).AddrPort().Port()), ports: map[portName]*Port{}}
	p.join(l)
	l.server = auth.Open(socket, l.admit)
	l.server.OnStarved(l.starve)
	listening.all = append(listening.all, l)
	return l, nil
}

// join adds p to l, unless another port of the same name is there, and reports which.
func (p *Port) join(l *listener) bool {
	if l.ports[p.name] == nil {
		l.ports[p.name], p.listeners = p, append(p.listeners, l)
	}
	return l.ports[p.name] == p
}

// inherit has p take calls wherever parent does, with the same key.
func (p *Port) inherit(parent *Port) error {
	listening.Lock()
	defer listening.Unlock()
	if len(parent.listeners) == 0 {
		return backends.Faultf(backends.ErrClosed, nil, "the group from which this one is made has been closed")
	}
	for _, l := range parent.listeners {
		if !p.join(l) {
			return backends.Faultf(backends.ErrInvalid, nil, "the same group is being made twice at once")
		}
	}
	// Whoever has the parent's key can derive this group's secret, so a new key would keep no one out.
	p.host, p.own, p.tls = parent.host, parent.own, parent.tls
	return nil
}

// bind listens at a, on the first of ports that is free.
func bind(a netip.Addr, ports settings.Ports) (*net.TCPListener, error) {
	// An IPv6 address cannot be bound otherwise in its first seconds, while the kernel looks for duplicates.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_IP, syscall.IP_FREEBIND, 1) })
	}}
	// Two ranks that try a port at the same instant can both be refused it, so they try again at different times.
	for passes := 1; ; passes++ {
		var err error
		for port := range ports.All() {
			var socket net.Listener
			if socket, err = config.Listen(context.Background(), "tcp", netip.AddrPortFrom(a, port).String()); err == nil {
				return socket.(*net.TCPListener), nil
			} else if !errors.Is(err, syscall.EADDRINUSE) {
				return nil, err
			}
		}
		if passes == 3 {
			return nil, err
		}
		time.Sleep(entropy.Below(5 * time.Millisecond))
	}
}

// stopListening takes p from its listeners, and closes those that no other port uses.
func (p *Port) stopListening() {
	var unused []*listener
	listening.Lock()
	for _, l := range p.listeners {
		if delete(l.ports, p.name); len(l.ports) == 0 {
			l.server.Refuse() // now, so that the next group finds the port free
			unused = append(unused, l)
		}
	}
	p.listeners = nil
	if listening.all = slices.DeleteFunc(listening.all, func(l *listener) bool { return len(l.ports) == 0 }); len(listening.all) == 0 {
		histories.Clear()
	}
	listening.Unlock()
	for _, l := range unused {
		l.server.Close() // which waits for handshakes, and they take the lock
	}
}

// noSuchPort is TLS's fatal alert unrecognized_name. A caller that gets it does not take the hang-up for a reset.
var noSuchPort = []byte{21, 3, 3, 0, 2, 2, 112}

// admit passes a call to the port that it names.
func (l *listener) admit(socket auth.Conn) (keep func()) {
	var name portName
	if _, err := io.ReadFull(socket, name[:]); err != nil {
		return nil
	}
	listening.Lock()
	p := l.ports[name]
	listening.Unlock()
	if p == nil {
		_, _ = socket.Write(noSuchPort) // the caller is dropped either way
		return nil
	}
	return p.admit(socket.(*net.TCPConn))
}

// starve tells all of l's ports that a call cannot be taken, as there is no telling which it is for.
func (l *listener) starve(cause error) {
	listening.Lock()
	ports := slices.Collect(maps.Values(l.ports))
	listening.Unlock()
	for _, p := range ports {
		select {
		case <-p.started:
			p.spawn(func() { p.starved(cause) })
		default:
		}
	}
}
