package bootstrap

import (
	"net/netip"

	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/transport/tcp"
)

// Listen opens this rank's port, if there are several hosts. All ranks
// must have done so before any is called, as it would refuse the call.
func (b *Builder) Listen() (err error) {
	if len(b.Placement.Hosts) == 1 {
		return nil
	}
	s := b.Settings
	o := session.Options{
		Secret: b.secret, Rank: b.Rank, Size: b.Placement.Size(), Parent: b.parent, OneMachine: b.oneMachine, Ports: s.Ports,
		Interfaces: s.Interfaces, GlooInterfaces: s.GlooInterfaces, NCCLInterfaces: s.NCCLInterfaces, Store: b.storeAddresses,
		TLS: s.TLS == "1", NoTLS: s.TLS == "0", Silence: s.Silence, SilenceSet: s.SilenceSet,
	}
	if !b.oneMachine {
		o.Callers = b.Placement.Watchers(b.Rank)
	}
	if b.Node, err = tcp.Listen(o); err == nil && b.parent != nil {
		b.setContacts(func(rank int) session.Contact { return b.parent.Contact(b.members[rank]) })
	}
	return err
}

func (b *Builder) setContacts(contactOf func(rank int) session.Contact) {
	size := b.Placement.Size()
	b.Addresses = make([][]netip.AddrPort, size)
	preferences := make([][]session.Preference, size)
	for rank := range size {
		c := contactOf(rank)
		b.Addresses[rank], preferences[rank] = c.Addresses, c.Preferences
	}
	b.Node.Prefer(preferences)
}
