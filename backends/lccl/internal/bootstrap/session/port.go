package session

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/settings"
)

// Options are a port's settings.
type Options struct {
	Secret     auth.Secret
	Rank, Size int

	// Interfaces is LCCL_SOCKET_IFNAME: the only interfaces to use, in order. Empty means any.
	Interfaces string
	// These say which of those to prefer: GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, and the addresses of the store.
	GlooInterfaces, NCCLInterfaces string
	Store                          []netip.Addr
	// OneMachine says that loopback reaches every rank.
	OneMachine bool
	Ports      settings.Ports
	// Parent, if not nil, is a port whose addresses and key this one has, whatever the fields above say.
	Parent *Port

	// Callers are the ranks that call this one as soon as they have started. If there
	// are any, a rank that takes no calls can be reached all the same: see spare.go.
	Callers []int
	// TLS says that all connections stay encrypted after their handshake, and NoTLS that none does.
	// With neither, those do that go to another machine and have a public address at either end.
	TLS, NoTLS bool
	// Silence is how long another host's kernel may fail to answer before the host
	// counts as cut off. The kernel answers for a rank that is busy or stopped.
	Silence time.Duration
	// SilenceSet says that Silence is the user's choice, not the default.
	SilenceSet bool
}

// A Contact is where a rank can be called.
type Contact struct {
	Addresses   []netip.AddrPort `json:",omitempty"`
	Preferences []Preference     `json:",omitempty"` // for each of Addresses
}

// A Port is where one rank of a group takes calls, and makes them.
type Port struct {
	Options
	name      portName
	host      host
	own       Contact
	listeners []*listener // guarded by listening
	tls       *tls.Config

	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	running sync.WaitGroup

	preferences [][]Preference
	started     chan struct{} // closed once the next four are set
	startTime   time.Time
	addresses   [][]netip.AddrPort
	answer      func(peer int, purpose uint32, conn *Conn)
	starved     func(error)

	mu       sync.Mutex
	peers    map[int]*peer
	shutOut  int                  // counts the peers whose first call came on a spare
	failures map[int]*Unreachable // for Unreached; nil while a first call waits
}

func (p *Port) nameOf(rank int) portName {
	return portName(p.Secret.Derive("port", fmt.Append(nil, auth.Version, rank)))
}

// Addresses returns what the other ranks need in order to call this one.
func (p *Port) Addresses() []netip.AddrPort { return p.own.Addresses }

// Contact returns that of any rank, or before Start only this one's.
func (p *Port) Contact(rank int) Contact {
	if rank == p.Rank {
		return p.own
	}
	c := Contact{Addresses: p.addresses[rank]}
	if p.preferences != nil {
		c.Preferences = p.preferences[rank]
	}
	return c
}

// Prefer gives the port the Preferences of every rank's Contact. It is optional, and comes before Start.
func (p *Port) Prefer(preferences [][]Preference) { p.preferences = preferences }

// spawn runs f on a goroutine that Close waits for, unless it has been called. It reports which.
func (p *Port) spawn(f func()) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() == nil {
		p.running.Go(f)
	}
	return p.ctx.Err() == nil
}

// A greeting is what a caller says first.
type greeting struct {
	From, Purpose uint32
	// Spare says that this is no call, but a connection on which the other end may make one.
	Spare bool
}

func (p *Port) writeGreeting(conn *Conn, g greeting) error {
	g.From = uint32(p.Rank)
	return binary.Write(conn, binary.LittleEndian, g)
}

// readGreeting reports whether there was one, from a rank of the group.
func (p *Port) readGreeting(r io.Reader) (g greeting, valid bool) {
	err := binary.Read(r, binary.LittleEndian, &g)
	return g, err == nil && uint(g.From) < uint(p.Size)
}

// handOut passes on a call whose greeting has been read.
func (p *Port) handOut(g greeting, conn *Conn) {
	conn.endHandshake(staysEncrypted(conn))
	if !p.spawn(func() { p.answer(int(g.From), g.Purpose, conn) }) {
		_ = conn.Close()
	}
}

// greet is the end of the caller's side, after TLS's handshake.
func (p *Port) greet(conn *Conn, purpose uint32) error {
	if err := p.writeGreeting(conn, greeting{Purpose: purpose}); err != nil {
		return err
	}
	conn.endHandshake(staysEncrypted(conn))
	var answer [1]byte
	_, err := io.ReadFull(conn, answer[:])
	if err == nil && answer[0] != accepted {
		return auth.ErrStranger
	}
	return err
}
