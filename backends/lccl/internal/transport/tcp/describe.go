package tcp

import (
	"net/netip"
	"slices"
)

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
