package bootstrap

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/tcp"
)

func (b *Builder) listen() (err error) {
	b.Node, err = tcp.Listen(tcp.Options{
		Secret: b.secret, Rank: b.Rank, Size: b.size(),
		Interfaces: b.Settings.Interfaces, OneMachine: b.oneMachine, TLS: b.Settings.TLS, Silence: b.Settings.Silence,
	})
	return err
}

// A Contact is where a rank listens, or else why it cannot, so that the others need not wait for it.
type Contact struct {
	Addresses []netip.AddrPort
	Failure   string `json:",omitempty"`
}

// Listen opens this rank's port. With an error, the Contact tells the other ranks of it.
func (b *Builder) Listen() (Contact, error) {
	if err := b.listen(); err != nil {
		return Contact{Failure: fmt.Sprintf("%.300s", err)}, err
	}
	return Contact{Addresses: b.Node.Addresses()}, nil
}

func (b *Builder) shareAddresses(ctx context.Context, shared *exchange) ([][]netip.AddrPort, error) {
	mine, failure := b.Listen()
	contacts, err := share(ctx, shared, "address", mine)
	if failure != nil {
		return nil, failure
	} else if err != nil {
		return nil, err
	}
	return addressesOf(contacts)
}

func addressesOf(contacts []Contact) ([][]netip.AddrPort, error) {
	addresses := make([][]netip.AddrPort, len(contacts))
	for rank, c := range contacts {
		if len(c.Addresses) == 0 || len(c.Addresses) > tcp.MaxAddresses {
			return nil, backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot listen: %s", rank, c.Failure)
		}
		addresses[rank] = c.Addresses
	}
	return addresses, nil
}

// ContactSize has room for a dozen IPv6 addresses, or a failure.
const ContactSize = 2048

// Padded returns c in ContactSize bytes, for an all-gather.
func (c Contact) Padded() []byte {
	encoded, _ := json.Marshal(c) // addresses and a string cannot fail
	padded := bytes.Repeat([]byte(" "), ContactSize)
	copy(padded, encoded)
	return padded
}

// DecodeContacts reads each rank's Contact. One that is unreadable becomes a failure.
func DecodeContacts(encoded [][]byte) []Contact {
	contacts := make([]Contact, len(encoded))
	for r := range contacts {
		if err := json.Unmarshal(encoded[r], &contacts[r]); err != nil {
			contacts[r] = Contact{Failure: "its addresses are unreadable"}
		}
	}
	return contacts
}
