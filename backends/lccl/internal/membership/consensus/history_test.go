package consensus

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

var (
	histories = flag.Int("histories", 200, "how many histories to simulate")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first history; the others count up from it")
)

// TestHistories runs agreements on a simulated network, through deaths, pauses, resets,
// partitions and heals. A seed fixes the faults and their times, but not Go's scheduler.
func TestHistories(t *testing.T) {
	for i := range *histories {
		seed := *firstSeed + uint64(i)
		synctest.Test(t, func(t *testing.T) {
			h := newHistory(seed)
			h.play()
			if h.judge(t); t.Failed() {
				t.Logf("replay with -run=TestHistories -args -histories=1 -seed=%d\n%s", seed, strings.Join(h.log, "\n"))
			}
		})
	}
}

const (
	patience = 3 * time.Second
	// A history's faults have all happened by faultsEnd, and a rank that still runs at historyEnd hangs.
	faultsEnd  = 5 * patience
	historyEnd = 100 * patience
)

// A history is one clique's attempt to shrink.
type history struct {
	*network
	script     *rand.Rand // the faults, apart from the network's delays
	start      time.Time
	ranks      []*simulatedRank
	onlyDeaths bool
	running    sync.WaitGroup
	log        []string
}

// A simulatedRank does for an agreement what the engine's communicator does.
type simulatedRank struct {
	*Acceptor
	kill context.CancelFunc
	// control carries this rank's marks, and then its end, to each other rank.
	control []*stream

	// What this rank has heard on the others' control streams.
	leftOutBy, sawEnd []bool
	superseded        bool

	// committed is the nonce of the last share that it built, until it abandons that.
	committed string
	killed    bool
	returned  bool
	verdict   Proposal
	err       error
}

func newHistory(seed uint64) *history {
	script := rand.New(rand.NewPCG(seed, 0))
	size := 2 + script.IntN(6)
	latency := []time.Duration{time.Millisecond, 20 * time.Millisecond}[script.IntN(2)]
	h := &history{
		network: newNetwork(rand.New(rand.NewPCG(seed, 1)), size, latency),
		script:  script, start: time.Now(), onlyDeaths: script.IntN(4) == 0,
	}
	for rank := range size {
		r := &simulatedRank{Acceptor: NewAcceptor(rank, size), leftOutBy: make([]bool, size), sawEnd: make([]bool, size)}
		for peer := range size {
			r.control = append(r.control, h.newStream(rank, peer))
		}
		h.ranks = append(h.ranks, r)
	}
	return h
}

func (h *history) logf(format string, args ...any) {
	h.log = append(h.log, fmt.Sprintf("%12v ", time.Since(h.start))+fmt.Sprintf(format, args...))
}

// moment returns a time at which something is likely to be under way: just after the start, or after a timeout.
func (h *history) moment() time.Duration {
	base := []time.Duration{0, 0, 0, grace, patience, patience + 2*grace, 2 * patience}[h.script.IntN(7)]
	return base + time.Duration(h.script.Int64N(int64(8*h.latency)))
}

func (h *history) at(when time.Duration, what string, edit func()) {
	h.running.Go(func() {
		time.Sleep(when)
		h.change(func() {
			h.logf("%s", what)
			edit()
		})
	})
}

func (h *history) play() {
	size := len(h.ranks)
	for _, r := range h.ranks {
		ctx, kill := context.WithTimeout(context.Background(), historyEnd)
		r.kill = kill
		late := time.Duration(h.script.Int64N(int64(2 * h.latency)))
		stay := []time.Duration{0, grace, 4 * patience}[h.script.IntN(3)]
		h.running.Go(func() { h.live(ctx, r, late, stay) })
	}
	for range 1 + h.script.IntN(4) {
		when, rank, other := h.moment(), h.script.IntN(size), h.script.IntN(size)
		until := when + h.moment()
		switch fault := h.script.IntN(4); {
		case fault == 0 || h.onlyDeaths:
			h.at(when, fmt.Sprint("kill ", rank), func() {
				h.ranks[rank].killed = true
				h.loseSome(rank)
				h.exit(h.ranks[rank])
			})
		case fault == 1:
			h.at(when, fmt.Sprint("stop ", rank), func() { h.stopped[rank] = !h.ended[rank] })
			h.at(until+1, fmt.Sprint("continue ", rank), func() { h.stopped[rank] = false })
		case fault == 2:
			h.at(when, fmt.Sprint("reset ", rank, " and ", other), func() { h.resetBetween(rank, other) })
		default:
			sides, rejects := make([]int, size), h.script.IntN(2) == 0
			for i := range sides {
				sides[i] = h.script.IntN(2)
			}
			if h.script.IntN(2) == 0 {
				until = faultsEnd
			}
			h.at(when, fmt.Sprint("partition ", sides, ", rejecting: ", rejects), func() { h.side, h.rejects = sides, rejects })
			h.at(until+1, "heal", func() { h.side = make([]int, size) })
		}
	}
	h.running.Wait()
}

// live is the life of a rank, which comes late, and stays for a while after the agreement.
func (h *history) live(ctx context.Context, r *simulatedRank, late, stay time.Duration) {
	time.Sleep(late)
	verdict, err := r.Run(ctx, Plan{
		Patience: patience,
		Call:     func(ctx context.Context, peer int) (io.ReadWriteCloser, error) { return h.call(ctx, r, peer) },
		Gone: func(peer int) (gone bool) {
			h.act(r, func() { gone = r.sawEnd[peer] && !r.leftOutBy[peer] })
			return gone
		},
		Superseded: func() (superseded bool) {
			h.act(r, func() { superseded = r.superseded })
			return superseded
		},
		Build: func(_ context.Context, proposal Proposal, barrier func() error) error {
			return h.build(r, proposal, barrier)
		},
	})
	h.act(r, func() {
		h.logf("rank %d returns %v, %v", r.rank, verdict, err)
		if r.returned, r.verdict, r.err = true, verdict, err; err == nil {
			h.tell(r, func(peer *simulatedRank) { peer.superseded = true })
		}
	})
	time.Sleep(stay)
	h.act(r, func() { h.exit(r) })
	r.Close()
}

// act runs f under the lock when r is not stopped, unless r has ended.
func (h *history) act(r *simulatedRank, f func()) {
	_ = h.await(context.Background(), func() bool {
		if !h.stopped[r.rank] && !h.ended[r.rank] {
			f()
			return true
		}
		return h.ended[r.rank]
	})
}

func (h *history) tell(r *simulatedRank, hear func(peer *simulatedRank)) {
	for peer, s := range r.control {
		h.send(s, func() { hear(h.ranks[peer]) })
	}
}

func (h *history) exit(r *simulatedRank) {
	if !h.ended[r.rank] {
		h.end(r.rank)
		h.tell(r, func(peer *simulatedRank) { peer.sawEnd[r.rank] = true })
		r.kill()
	}
}

var errUnreachable = errors.New("unreachable")

func (h *history) call(ctx context.Context, r *simulatedRank, peer int) (io.ReadWriteCloser, error) {
	time.Sleep(h.latency)
	var near, far *conn
	err := h.await(ctx, func() bool {
		apart := h.side[r.rank] != h.side[peer]
		switch {
		case h.stopped[r.rank]:
			return false
		case h.ended[r.rank]:
			return true
		case apart:
			return h.rejects
		case h.ended[peer]: // the engine waits for the proof, if one is on its way
			return r.sawEnd[peer] || h.ranks[peer].control[r.rank].reset
		case !h.stopped[peer]:
			near, far = h.connect(r.rank, peer)
		}
		return near != nil
	})
	if near == nil {
		return nil, errors.Join(err, errUnreachable)
	}
	h.running.Go(func() { h.ranks[peer].Answer(r.rank, far) })
	return near, nil
}

func (h *history) build(r *simulatedRank, proposal Proposal, barrier func() error) error {
	h.act(r, func() {
		h.logf("rank %d builds %v", r.rank, proposal)
		r.committed = ""
		h.tell(r, func(peer *simulatedRank) {
			peer.leftOutBy[r.rank] = peer.leftOutBy[r.rank] || !slices.Contains(proposal.Members, peer.rank)
		})
	})
	if err := barrier(); err != nil {
		return err
	}
	h.act(r, func() { r.committed = proposal.Nonce })
	return nil
}

// canGoOn reports whether the ranks that got verdict could work together, or shrink again.
// For them, a member that died with its share is gone, and any other that is absent is silent.
func (h *history) canGoOn(verdict Proposal) bool {
	var came, silent []int
	for _, rank := range verdict.Members {
		switch r := h.ranks[rank]; {
		case r.verdict.Nonce == verdict.Nonce:
			came = append(came, rank)
		case r.returned || r.committed != verdict.Nonce:
			silent = append(silent, rank)
		}
	}
	return len(came) > len(silent) || len(came) == len(silent) && came[0] < silent[0]
}

func (h *history) judge(t *testing.T) {
	worlds, survivors := map[string][]int{}, map[string][]int{}
	for _, r := range h.ranks {
		assert.NotErrorIs(t, r.err, context.DeadlineExceeded, "HANG on rank %d", r.rank)
		if r.returned && r.err == nil {
			assert.Contains(t, r.verdict.Members, r.rank)
			if h.canGoOn(r.verdict) {
				worlds[r.verdict.Nonce] = r.verdict.Members
			}
		}
		if h.onlyDeaths && !r.killed {
			assert.NoError(t, r.err, "rank %d has seen nothing but deaths", r.rank)
			survivors[r.verdict.Nonce] = append(survivors[r.verdict.Nonce], r.rank)
		}
	}
	assert.LessOrEqual(t, len(survivors), 1, "the survivors of plain deaths have different verdicts: %v", survivors)
	assert.LessOrEqual(t, len(worlds), 1, "TWO WORLDS: %v", worlds)
}
