package membership

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/internal/poll"
)

// A rank watches another through a control connection, which it makes and then only reads.
// That is the one source of proof that a rank on another host has ended:
//
//   - A live rank never closes the connection without a goodbye, so a clean end of the stream
//     is its kernel's word that the process is gone. A firewall can refuse a call, reset a
//     connection or drop its packets, but none of those ends a stream cleanly.
//   - The stream is ordered, so the watcher has by then read all that the rank announced.
//
// Both depend on the watcher not writing until it hangs up. A process that dies with unread input resets the
// connection instead of ending it, and a write can consume a reset, which then reads as a clean end.
//
// A connection that ends in any other way is made again. Each begins with all the news so far, so none is lost.

// A Network is how a [Watcher] reaches other ranks. A call that fails returns a [session.Unreachable].
// Closing a connection ends a Read that is blocked on it, and a few KiB can be written without blocking.
type Network interface {
	// Watch connects to peer's [Watcher.AddWatcher].
	Watch(ctx context.Context, peer int) (io.ReadWriteCloser, error)
	// Inquire connects to peer, which writes its [Progress.Status] and hangs up, unless it has left.
	Inquire(ctx context.Context, peer int) (io.ReadCloser, error)
}

// Events hears from a [Watcher], on any goroutine, until its Close returns.
type Events interface {
	// Failed says that a rank has died or cannot be reached, or that a resource has run out.
	Failed(cause error)
	// Reported passes on what some rank gave to [Watcher.Report].
	Reported(report []byte)
	// WatchEnded says that a rank's fate has been settled.
	WatchEnded()
}

// A fate is what a watcher knows of a rank.
type fate uint8

const (
	unwatched fate = iota
	calling
	watched
	broken // it was watched, and is being called again
	left   // in good order
	died
	cutOff // it may be alive, but is no longer called
	absent // it did not answer when its turn to be watched came, most likely because it had left
)

// A Watcher is one rank's end of its control connections. It learns the fates of the ranks
// that it watches, and tells its own news, and what it has heard, to those that watch it.
type Watcher struct {
	rank    int
	silence Silence
	lists   [][]int
	network Network
	events  Events

	ctx     context.Context // ends when this rank leaves
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	fates      []fate                     // by rank
	leftOutBy  map[int]bool               // the ranks that have called LeaveOut on this one
	leavesOut  map[int]bool               // those on which this one has
	hosts      map[int]string             // the names that watched ranks have given for theirs
	expected   map[int]bool               // the ranks whose watch on this one is open, or broke and will be made again
	watchers   map[io.ReadWriteCloser]int // the rank at the other end of each connection that this one writes
	report     []byte
	superseded bool
}

// NewWatcher returns the Watcher of rank among size. From Start, it watches the first rank of each
// of lists that has not left.
func NewWatcher(rank, size int, lists [][]int, silence Silence, network Network, events Events) *Watcher {
	w := &Watcher{
		rank: rank, silence: silence, lists: lists, network: network, events: events, fates: make([]fate, size),
		leftOutBy: map[int]bool{}, leavesOut: map[int]bool{}, watchers: map[io.ReadWriteCloser]int{},
		hosts: map[int]string{}, expected: map[int]bool{},
	}
	for _, list := range lists {
		w.fates[list[0]] = calling
	}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	return w
}

// Start calls the ranks that are to be watched.
func (w *Watcher) Start() {
	for _, list := range w.lists {
		w.running.Go(func() { w.watchInTurn(list) })
	}
}

// watchInTurn watches the first of ranks, and each time that one leaves, the next.
func (w *Watcher) watchInTurn(ranks []int) {
	for i, peer := range ranks {
		w.mu.Lock()
		skip := i > 0 && w.fates[peer] == left
		if !skip {
			w.fates[peer] = calling
		}
		w.mu.Unlock()
		if !skip && !w.watch(peer, i == 0) {
			return
		}
	}
}

const (
	// The pause after a failed call doubles between these.
	firstPause, longestPause = 5 * time.Millisecond, time.Second
	// firstContact is how long a clique that is being connected waits for a host that has never
	// answered. A longer wait would mostly put off the news that a firewall or an address is wrong.
	firstContact = 10 * time.Second
)

// watch follows peer to its end, and reports whether that has done the clique no harm.
// A peer that is required cannot have left, as the clique is still being connected.
func (w *Watcher) watch(peer int, required bool) (harmless bool) {
	outcome := calling
	for lost, pause := time.Now(), time.Duration(0); outcome == calling || outcome == broken; {
		if !poll.Sleep(w.ctx, pause) {
			return false
		}
		conn, err := w.network.Watch(w.ctx, peer)
		if err == nil {
			hangUp := closeWith(w.ctx, watchConn{conn})
			err = w.hear(peer, conn)
			hangUp()
		}
		if w.ctx.Err() != nil {
			return false
		}
		if pause = min(max(2*pause, firstPause), longestPause); w.Watches(peer) {
			lost, pause = time.Now(), 0
		}
		outcome = w.judge(peer, required, err, time.Since(lost))
		w.mu.Lock()
		w.fates[peer] = outcome
		w.mu.Unlock()
	}
	w.events.WatchEnded()
	return outcome == left || outcome == absent
}

// judge returns peer's fate, after err has ended a call or a connection, and peer has been out of reach for d.
// If that is a failure, it is recorded first.
func (w *Watcher) judge(peer int, required bool, err error, d time.Duration) fate {
	switch before := w.fateOf(peer); {
	case err == nil:
		return left
	case before == watched && errors.Is(err, io.EOF):
		w.events.Failed(backends.Faultf(backends.ErrDied, []int{peer}, "rank %d died", peer))
		return died
	case session.IsExhaustion(err):
		w.events.Failed(w.CannotReach(peer, err))
	case before != calling:
		// The kernel ends a connection for silence only after the whole limit.
		if w.silence.EvenIfIdle && (d >= w.silence.Limit || before == watched && session.IsSilence(err)) {
			w.events.Failed(w.cutOff(peer, err))
		}
		return broken // after a failure too, since a shrink may yet need its news
	case !isRefusal(err) && d < w.silence.Limit && (!required || d < firstContact || wasReachedBefore(err)):
		return calling
	case !required:
		return absent
	case w.awaitVerdict():
		w.events.Failed(w.CannotReach(peer, err))
	}
	return cutOff
}

// A watchConn is the watcher's end of a control connection.
type watchConn struct{ io.WriteCloser }

// Close first writes a byte. If a notice is unread, closing resets the connection, which must not pass for a break.
func (c watchConn) Close() error {
	_, _ = c.Write([]byte{0}) // it fails if the connection has really broken
	return c.WriteCloser.Close()
}

// hear acts on peer's notices. It returns nil after a goodbye.
func (w *Watcher) hear(peer int, conn io.Reader) error {
	for {
		kind, body, err := readNotice(conn)
		if err != nil {
			return err
		}
		switch kind {
		case failure:
			w.events.Reported(body)
			w.Report(body)
		case superseded:
			w.Supersede()
		default:
			if w.note(peer, kind, body); kind == goodbye {
				return nil
			}
		}
	}
}

func (w *Watcher) note(peer int, kind byte, body []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch size := len(w.fates); {
	case kind == welcome:
		w.fates[peer] = watched
		w.hosts[peer] = string(body[min(len(body), 4):])
	case kind == leftOut:
		w.leftOutBy[peer] = true
	case kind == goodbye && len(body) == 4:
		// Those ranks need not be called, which takes long if their hosts have gone too.
		for i := range int(min(binary.LittleEndian.Uint32(body), uint32(size))) {
			if rank := (peer + 1 + i) % size; w.fates[rank] == unwatched || w.fates[rank] == absent {
				w.fates[rank] = left
			}
		}
	}
}

// Unwatched returns the ranks that this one is to watch, and has not reached yet.
func (w *Watcher) Unwatched() (ranks []int) {
	for _, list := range w.lists {
		if w.fateOf(list[0]) == calling {
			ranks = append(ranks, list[0])
		}
	}
	slices.Sort(ranks)
	return ranks
}

// HasLeft reports whether peer is known to have left in good order.
func (w *Watcher) HasLeft(peer int) bool { return w.fateOf(peer) == left }

// Gone reports whether there is proof that peer has died or left, and had not called LeaveOut on this rank.
func (w *Watcher) Gone(peer int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return (w.fates[peer] == left || w.fates[peer] == died) && !w.leftOutBy[peer]
}
