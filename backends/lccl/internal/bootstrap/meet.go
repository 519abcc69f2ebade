package bootstrap

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/backends/lccl/internal/shm"
	"lccl/backends/lccl/internal/topology"
	"lccl/internal/digest"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// A reply is what a rank tells the others once it has tried to attach to its host's memory, and to listen.
type reply struct {
	// Contact is where it listens, and ListenFailure why it cannot, so that the others need not wait for it.
	Contact       session.Contact
	ListenFailure string `json:",omitempty"`
	// Leader is the first rank of its host, and Neighbors a digest of all those ranks.
	Leader    int
	Neighbors uint64
	// Trouble, if set, is why it could not attach.
	Trouble string `json:",omitempty"`
}

// A meeting is the engine's part in a [rendezvous.Meet].
type meeting struct {
	*Builder
	identity  identity
	markers   markers
	storeHost string
	// What the last attempt found: why the clique cannot be, why this rank has no memory, and why it has no port.
	refusal, trouble, listenFailure error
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
		return b.Attach(ctx)
	}
	m := &meeting{Builder: b, identity: identityOf(b.Settings, invalid), storeHost: store.Host(s)}
	defer func() { m.markers.close() }()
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
	m.markers.close()
	m.markers, m.trouble = newMarkers()
	m.identity.Marker, m.listenFailure = m.markers.name, nil
	return m.identity
}

func (m *meeting) reply(ctx context.Context, clique backends.Clique, all []identity, waiting rendezvous.Waiting) (r reply) {
	m.Clique, m.secret = clique, auth.NewSecret(clique.ID, m.Settings.Passphrase)
	if m.refusal = checkAlike(all); m.refusal != nil {
		return r
	}
	m.findNeighbors(all)
	neighbors := m.Placement.Neighbors(m.Rank)
	r.Leader, r.Neighbors = neighbors[0], digest.Of(0, neighbors...)
	if r.Leader == m.Rank && m.trouble == nil {
		m.trouble = m.offer()
	}
	if m.markers.drop(undecided); r.Leader != m.Rank {
		done := waiting(r.Leader)
		m.trouble = m.join(ctx, func() bool { return m.markers.finds(all[r.Leader].Marker, undecided) })
		done()
	}
	if m.trouble != nil {
		r.Trouble = strings.TrimPrefix(fmt.Sprintf("%.300s", m.trouble), backends.ErrSystem.Error()+": ")
	} else if len(neighbors) < len(all) && m.Settings.Transport != "shm" {
		if !m.oneMachine {
			m.storeAddresses = resolve(ctx, m.storeHost)
		}
		if m.listenFailure = m.Listen(); m.listenFailure != nil {
			r.ListenFailure = fmt.Sprintf("%.300s", m.listenFailure)
		} else {
			r.Contact = m.Node.Contact(m.Rank)
		}
	}
	return r
}

// findNeighbors sets a placement that is right about this rank's host, and has each other rank alone.
func (m *meeting) findNeighbors(all []identity) {
	m.oneMachine = true
	m.Placement = topology.Place(len(all), func(rank int) int {
		near := rank == m.Rank || m.markers.finds(all[rank].Marker, present)
		if m.oneMachine = m.oneMachine && near; near && all[rank].Host == m.identity.Host && m.Settings.SharesMemory() {
			return -1
		}
		return rank
	})
}

// conclude settles the placement. It reports whether the ranks must meet again, because some could not attach
// to their host's memory, or do not agree on who shares it. Each rank of such a host then comes as a host of its own.
func (m *meeting) conclude(replies []reply) (again bool, err error) {
	m.Placement = topology.Place(len(replies), func(rank int) int { return replies[rank].Leader })
	digests := make([]uint64, len(m.Placement.Hosts))
	for host, ranks := range m.Placement.Hosts {
		digests[host] = digest.Of(0, ranks...)
	}
	for rank, r := range replies {
		if r.Trouble != "" && r.Neighbors == digest.Of(0, rank) {
			return false, backends.Faultf(backends.ErrSystem, []int{rank}, "rank %d cannot start: %s", rank, r.Trouble)
		}
		if r.Trouble == "" && r.Neighbors != digests[m.Placement.Host[rank]] {
			r.Trouble = "the ranks of its host do not all find each other"
		}
		switch {
		case r.Trouble == "":
			continue
		case m.Settings.Transport == "shm":
			return false, backends.Faultf(backends.ErrSystem, []int{rank},
				"LCCL_TRANSPORT is shm, but rank %d cannot share memory: %s", rank, r.Trouble)
		case m.Placement.SameHost(rank, m.Rank):
			m.Settings.Log("falling back to TCP", "rank", m.Rank, "because of rank", rank, "cause", r.Trouble)
			m.identity.Host = fmt.Sprint("rank ", m.Rank)
		}
		again = true
	}
	switch hosts := m.Placement.Hosts; {
	case again:
		return true, nil
	case m.Settings.Transport == "shm" && len(hosts) > 1:
		return false, backends.Faultf(backends.ErrUnsupported, hosts[1][:1],
			"LCCL_TRANSPORT is shm, but rank %d cannot share memory with rank 0", hosts[1][0])
	case m.listenFailure != nil || len(hosts) == 1:
		return false, m.listenFailure
	}
	if rank := slices.IndexFunc(replies, func(r reply) bool { return len(r.Contact.Addresses) == 0 }); rank >= 0 {
		return false, backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot listen: %s", rank, replies[rank].ListenFailure)
	}
	m.setContacts(func(rank int) session.Contact { return replies[rank].Contact })
	return false, nil
}
