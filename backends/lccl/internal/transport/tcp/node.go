package tcp

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"lccl/backends/lccl/internal/bootstrap/session"
)

// A Purpose keeps apart streams that must not wait for each other.
type Purpose uint32

// Collectives, Messages and Windows are the purposes of a Link. The others are those of calls that make none.
const (
	Collectives Purpose = iota
	Messages
	Windows
	drain // the caller is leaving, and wants its messages read
	// FirstService is the first purpose that is the Handler's, to use as it likes. The last is 255.
	FirstService
	// knock, added to a Link's purpose, asks a lower rank to call back.
	knock Purpose = 1 << 8
)

// MaxLinks bounds the links that a pair of ranks has for one purpose.
const MaxLinks = 256

// Numbered returns the purpose of another link for p, which is itself number 0.
func (p Purpose) Numbered(number int) Purpose { return p | Purpose(number)<<16 }

// base and number undo Numbered.
func (p Purpose) base() Purpose { return p & (1<<16 - 1) }
func (p Purpose) number() int   { return int(p >> 16) }

type linkKey struct {
	peer    int
	purpose Purpose
}

// A Handler hears from a node, on any goroutine, until its Disconnect returns.
type Handler interface {
	// Changed says that a link for purpose has opened or ended.
	Changed(purpose Purpose)
	// Failed says that a rank cannot be reached, or that a resource has run out.
	Failed(cause error)
	// ExpectsCalls reports whether the rank depends on calls that no user of a Link is waiting for.
	ExpectsCalls() bool
	// GivesUp reports whether there is no point in calling peer again, after cause has ended a connection or a call.
	// It may block for a while.
	GivesUp(peer int, cause error) bool
	// Unanswered says for how long an operation has waited for peer while its host was silent, and how that shows.
	Unanswered(peer int, d time.Duration, sign error)
	// Accessed takes over the pipe by which peer uses this rank's windows. It does not block.
	Accessed(peer int, p *Pipe)
	// IsAway reports whether peer has left.
	IsAway(peer int) bool
	// Drain reads some of what has come on peer's link for Messages, and reports whether there was any.
	Drain(peer int) bool
	// Serve accepts or closes a call for a service. It is called until Close, which waits for it.
	Serve(peer int, service Purpose, conn *session.Conn)
}

// A Node is one rank's end of all its links.
type Node struct {
	*session.Port
	handler Handler
	// connect runs, on a goroutine of its own, for each link that is down.
	connect func(l *Link, connections int, cause error)

	ctx      context.Context // ends when the node leaves
	cancel   context.CancelFunc
	spawning sync.Mutex // orders the end of ctx and additions to running
	running  sync.WaitGroup
	knocking sync.Mutex

	mu    sync.Mutex
	links map[linkKey]*Link
}

// spawn runs f on a goroutine that Disconnect waits for, unless the node has left. It reports which.
func (n *Node) spawn(f func()) bool {
	n.spawning.Lock()
	defer n.spawning.Unlock()
	if n.ctx.Err() == nil {
		n.running.Go(f)
	}
	return n.ctx.Err() == nil
}

func (n *Node) allLinks() []*Link {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.links))
}

// Links appends those that exist for purpose, whatever their numbers.
func (n *Node) Links(links []*Link, purpose Purpose) []*Link {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, l := range n.links {
		if l.purpose.base() == purpose {
			links = append(links, l)
		}
	}
	return links
}
