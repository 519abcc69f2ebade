package bootstrap

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// A reply is what a rank tells the others once it has tried to attach to its host's memory, and to listen.
type reply struct {
	Contact Contact
	// Trouble, if set, is why it could not attach.
	Trouble string `json:",omitempty"`
}

// A meeting is the engine's part in a [rendezvous.Meet].
type meeting struct {
	*Builder
	identity identity
	marker   *marker
	// What the last attempt found: why the clique cannot be, and why this rank has no memory.
	refusal, trouble error
}

// Meet finds the other ranks, through s unless that is nil, and sets b's Clique if c has no id.
// Invalid, if not nil, is why this rank cannot go on: Meet tells the others, and returns it.
func (b *Builder) Meet(ctx context.Context, s store.Store, c rendezvous.Caller, invalid error) error {
	if s == nil {
		if invalid != nil {
			return invalid
		}
		if c.Size > shm.MaxRanks {
			return backends.Faultf(backends.ErrInvalid, nil, "more than %d ranks need a store", shm.MaxRanks)
		}
		b.Placement = topology.Together(c.Size)
		return b.Attach(ctx, nil)
	}
	m := &meeting{Builder: b, identity: identityOf(b.Settings, invalid)}
	defer func() { m.marker.close() }()
	for {
		_, replies, err := rendezvous.Meet(ctx, s, c,
			rendezvous.Exchange[identity, reply]{Passphrase: b.Settings.Passphrase, Hello: m.hello, Reply: m.reply})
		switch {
		case invalid != nil:
			return invalid
		case err != nil:
			return err
		case m.refusal != nil:
			return m.refusal
		}
		if again, err := m.conclude(replies); !again {
			return err
		}
	}
}

func (m *meeting) hello() identity {
	m.Discard()
	m.marker.close()
	m.marker, m.trouble = newMarker()
	m.identity.Marker = m.marker.name
	return m.identity
}

func (m *meeting) reply(ctx context.Context, clique backends.Clique, all []identity, waiting rendezvous.Waiting) (r reply) {
	m.Clique, m.secret = clique, auth.NewSecret(clique.ID, m.Settings.Passphrase)
	if m.refusal = m.place(all); m.refusal != nil {
		return r
	}
	if leader := m.Placement.Neighbors(m.Rank)[0]; leader == m.Rank {
		if m.trouble == nil {
			m.trouble = m.offer()
		}
		m.marker.close()
	} else {
		done := waiting(leader)
		m.trouble = m.join(ctx, func() bool { return isMarked(all[leader].Marker) })
		done()
	}
	if m.trouble != nil {
		r.Trouble = strings.TrimPrefix(fmt.Sprintf("%.300s", m.trouble), backends.ErrSystem.Error()+": ")
	}
	if len(m.Placement.Hosts) > 1 {
		r.Contact, m.refusal = m.Listen()
	}
	return r
}

// place puts the ranks that seem to share a host on one.
func (m *meeting) place(all []identity) error {
	if err := checkAlike(all); err != nil {
		return err
	}
	m.oneMachine = !slices.ContainsFunc(all, func(i identity) bool { return i.Machine != all[0].Machine })
	m.Placement = topology.Place(len(all), func(rank int) string { return all[rank].Host })
	if m.Settings.Transport == "tcp" {
		m.Placement = topology.Apart(len(all))
	}
	if hosts := m.Placement.Hosts; m.Settings.Transport == "shm" && len(hosts) > 1 {
		return backends.Faultf(backends.ErrUnsupported, hosts[1][:1],
			"LCCL_TRANSPORT is shm, but rank %d cannot share memory with rank 0", hosts[1][0])
	}
	return nil
}

// conclude reports whether the ranks must meet again, because some could not attach to their host's memory.
// Each rank of such a host then comes as a host of its own.
func (m *meeting) conclude(replies []reply) (again bool, err error) {
	contacts := make([]Contact, len(replies))
	for rank, r := range replies {
		contacts[rank] = r.Contact
		switch {
		case r.Trouble == "":
			continue
		case len(m.Placement.Neighbors(rank)) == 1:
			return false, backends.Faultf(backends.ErrSystem, []int{rank}, "rank %d cannot start: %s", rank, r.Trouble)
		case m.Settings.Transport == "shm":
			return false, backends.Faultf(backends.ErrSystem, []int{rank},
				"LCCL_TRANSPORT is shm, but rank %d cannot share memory: %s", rank, r.Trouble)
		case m.Placement.SameHost(rank, m.Rank):
			m.Settings.Log("falling back to TCP", "rank", m.Rank, "because of rank", rank, "cause", r.Trouble)
			m.identity.Host = fmt.Sprint("rank ", m.Rank)
		}
		again = true
	}
	if again {
		return true, nil
	}
	return false, m.setAddresses(contacts)
}
