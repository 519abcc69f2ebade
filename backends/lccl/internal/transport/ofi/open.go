package ofi

import (
	"net/netip"
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/ofi/libfabric"
	"lccl/internal/clock"
	"lccl/internal/scratch"
)

// Open returns a Node, which must be closed. It is not in use until Start.
func Open(o Options) (*Node, error) {
	library, err := libfabric.Load()
	if err != nil {
		return nil, err
	}
	device, err := choose(library.Devices, o.IPs)
	if err != nil {
		return nil, err
	}
	n := &Node{Options: o, broken: map[int]bool{}, failing: map[int]clock.Instant{}, streams: map[streamKey]*Stream{}}
	if n.alarm, err = newAlarm(); err != nil {
		return nil, err
	}
	if n.provider, n.traits, err = device.Open(o.Size); err == nil {
		n.Contact, n.Domain = Contact{device.Provider, n.traits.Name}, device.Domain
		n.Payload = min(n.Payload, n.traits.MaxMessage-headerSize)
		err = n.makeReceiveBuffers()
	}
	if err != nil {
		n.Close()
		return nil, backends.Faultf(backends.ErrSystem, nil, "libfabric's provider %s failed on %s: %v", device.Provider, device.Domain, err)
	}
	return n, nil
}

// choose returns a device of libfabric's favorite provider: the one with the best of ips, or else the first.
func choose(devices []libfabric.Device, ips []netip.Addr) (libfabric.Device, error) {
	first := devices[0]
	for _, ip := range ips {
		if i := slices.IndexFunc(devices, func(d libfabric.Device) bool { return d.Provider == first.Provider && d.IP == ip }); i >= 0 {
			return devices[i], nil
		}
	}
	if first.OverSockets() { // it would listen where lccl has been told not to
		return first, backends.Faultf(backends.ErrUnsupported, nil,
			"libfabric's provider %s has none of the addresses %v; LCCL_SOCKET_IFNAME chooses the interfaces", first.Provider, ips)
	}
	return first, nil
}

// Start gives the Node every rank's Contact.
func (n *Node) Start(contacts []Contact, handler Handler) error {
	n.handler, n.addresses = handler, make([]libfabric.Address, n.Size)
	for rank, c := range contacts {
		if first := contacts[0]; c.Provider != first.Provider || len(c.Name) != len(first.Name) {
			return backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d has libfabric's provider %s, with an address of %d bytes, but rank 0 has %s, with %d; FI_PROVIDER chooses it",
				rank, c.Provider, len(c.Name), first.Provider, len(first.Name))
		}
	}
	for rank, c := range contacts {
		var err error
		if n.addresses[rank], err = n.provider.Insert(c.Name); err != nil {
			return backends.Faultf(backends.ErrUnreachable, []int{rank}, "libfabric on rank %d refuses the address of rank %d: %v", n.Rank, rank, err)
		}
	}
	n.active = clock.Now()
	n.running.Go(n.serve)
	return nil
}

// Close frees the Node. No other call may be running or follow, but for [Exposure.Withdraw].
func (n *Node) Close() {
	n.mu.Lock()
	n.stop(nil)
	n.mu.Unlock()
	n.running.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.provider != nil {
		n.provider.Close()
	}
	for _, s := range n.streams {
		scratch.Release(s.backlog)
	}
	n.alarm.event.Close()
	n.provider, n.streams, n.buffers = nil, nil, buffers{}
}
