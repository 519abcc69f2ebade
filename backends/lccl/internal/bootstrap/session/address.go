package session

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"

	"lccl/backends"
)

// MaxAddresses bounds the addresses that a rank offers.
const MaxAddresses = 12

// An interfaceAddress is one of this machine's addresses, with its subnet.
type interfaceAddress struct {
	netip.Prefix
	name string
}

// localAddresses returns those of the interfaces that are up, but for link-local
// ones, which mean nothing on another host.
func localAddresses() ([]interfaceAddress, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, backends.Faultf(backends.ErrSystem, nil, "listing network interfaces: %v", err)
	}
	var found []interfaceAddress
	for _, i := range interfaces {
		addresses, err := i.Addrs()
		if err != nil || i.Flags&net.FlagUp == 0 { // an interface may vanish at any time
			continue
		}
		for _, a := range addresses {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
				found = append(found, interfaceAddress{prefix, i.Name})
			}
		}
	}
	return found, nil
}

// choose returns the addresses to offer, and whether to listen on those alone.
func choose(all []interfaceAddress, o Options) (chosen []netip.Addr, only bool, err error) {
	wanted := func(a interfaceAddress) bool { return a.Addr().IsLoopback() == o.OneMachine }
	if o.Interfaces != "" {
		names := strings.FieldsFunc(o.Interfaces, func(r rune) bool { return r == ',' || r == ' ' })
		wanted = func(a interfaceAddress) bool { return slices.Contains(names, a.name) }
	}
	var usable []string
	for _, a := range all {
		if usable = append(usable, a.name); wanted(a) {
			chosen = append(chosen, a.Addr())
		}
	}
	usable = slices.Compact(usable)
	switch {
	case chosen == nil && o.Interfaces != "":
		return nil, false, backends.Faultf(backends.ErrInvalid, nil,
			"LCCL_SOCKET_IFNAME is %q, but the interfaces that are up and have an address are %q", o.Interfaces, usable)
	case chosen == nil:
		return nil, false, backends.Faultf(backends.ErrSystem, nil,
			"no network interface can reach the other ranks: those that are up and have an address are %q", usable)
	}
	slices.SortStableFunc(chosen, func(a, b netip.Addr) int { return cmp.Compare(a.BitLen(), b.BitLen()) })
	if !slices.ContainsFunc(chosen, func(a netip.Addr) bool { return !a.IsLoopback() }) {
		chosen = chosen[:1] // a second reaches no one that the first does not
	}
	return chosen[:min(len(chosen), MaxAddresses)], o.Interfaces != "" || o.OneMachine, nil
}

// ranked returns a peer's addresses in the order to try them: first those on one
// of our subnets, and last those that are our own too, as Docker's bridge often is.
func ranked(theirs []netip.AddrPort, ours []interfaceAddress) []netip.AddrPort {
	distance := func(a netip.AddrPort) int {
		switch {
		case isOurs(a, ours):
			return 2
		case slices.ContainsFunc(ours, func(o interfaceAddress) bool { return o.Contains(a.Addr()) }):
			return 0
		}
		return 1
	}
	return slices.SortedStableFunc(slices.Values(theirs), func(a, b netip.AddrPort) int { return distance(a) - distance(b) })
}

func isOurs(a netip.AddrPort, ours []interfaceAddress) bool {
	return slices.ContainsFunc(ours, func(o interfaceAddress) bool { return o.Addr() == a.Addr() })
}

// listen returns listeners, and the addresses at which they can be called.
func listen(chosen []netip.Addr, only bool) (listeners []*net.TCPListener, offered []netip.AddrPort, err error) {
	var listener *net.TCPListener
	for _, a := range chosen {
		if only || listener == nil {
			var local net.TCPAddr // every address, of both families
			if only {
				local.IP = a.AsSlice()
			}
			if listener, err = net.ListenTCP("tcp", &local); err != nil {
				continue // such as an IPv6 address that is not ready yet
			}
			listeners = append(listeners, listener)
		}
		offered = append(offered, netip.AddrPortFrom(a, listener.Addr().(*net.TCPAddr).AddrPort().Port()))
	}
	if listeners == nil {
		return nil, nil, backends.Faultf(backends.ErrSystem, nil, "listening on %v: %v", chosen, err)
	}
	return listeners, offered, nil
}

// An Address is one at which this machine might be called.
type Address struct {
	Interface string       `json:"interface"`
	Prefix    netip.Prefix `json:"address"`
	// Offered says that a rank would give it to the ranks of other hosts.
	Offered bool `json:"offered"`
}

// Describe lists this machine's addresses, given Options.Interfaces. It opens no
// port. An error says why a rank would offer none, and comes with the list.
func Describe(interfaces string) ([]Address, error) {
	addresses := []Address{}
	all, err := localAddresses()
	if err != nil {
		return addresses, err
	}
	chosen, _, err := choose(all, Options{Interfaces: interfaces})
	for _, a := range all {
		addresses = append(addresses, Address{a.name, a.Prefix, slices.Contains(chosen, a.Addr())})
	}
	return addresses, err
}
