package gpu

import (
	"slices"
	"sync/atomic"
	"time"

	"lccl/backends"
)

// progress tells which ranks are late for a replayed collective.
//
// In each round the ranks gather how many steps their replays have taken. A rank joins the next once it has come further than
// the slowest had in the last. So no round is open while all are level, and otherwise those that are
// ahead wait in one for just the ranks that are behind.
type progress struct {
	// connected is set after host, once a collective has been captured.
	connected atomic.Bool
	host      Host

	// The watcher owns the rest.
	rounds, slowest uint64
	round           backends.Execution
	all             []uint64
	// broken is why no further round can be held, which may be that a rank has finished and left.
	broken error
}

// take works on a round, if one is due, for about patience.
func (n *progress) take(steps uint64, patience time.Duration) {
	if n.broken != nil || !n.connected.Load() || n.round == nil && steps <= n.slowest {
		return
	}
	if n.round == nil {
		n.rounds++
		n.all = make([]uint64, n.host.Size())
		round, err := n.host.Start(&backends.Op{
			Kind: backends.AllGather, DType: backends.Uint64, Seq: n.rounds,
			In: backends.Slice([]uint64{steps}), Out: backends.Slice(n.all), Unattended: true,
		})
		if n.broken = err; err != nil {
			return
		}
		n.round = round
	}
	if done, err := n.round.Advance(patience); done {
		n.round, n.broken, n.slowest = nil, err, slices.Min(n.all)
	}
}

// late returns the ranks that are behind this one, and words for them.
func (n *progress) late() ([]int, string) {
	if n.round == nil {
		return nil, ""
	}
	return n.round.Awaited()
}

// close follows the watcher's end.
func (n *progress) close(cause error) {
	if !n.connected.Load() {
		return
	}
	n.host.Abort(cause)
	abandon(n.round)
	_ = n.host.Close() // ours never fails
}
