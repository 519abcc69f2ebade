package membership

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
	"lccl/internal/poll"
)

const (
	// verdictTime is how long a rank whose connection has broken waits for the news of why.
	// A peer that goes because another has failed must not be blamed in its place.
	verdictTime = 300 * time.Millisecond
	// proofTime is how long the proof of a rank's end may take to follow a sign of it, such as a refused call.
	proofTime = 2 * time.Second
	// proofPause is how often the proof is looked for.
	proofPause = 5 * time.Millisecond
)

// awaitVerdict gives the news of a failure time to come, and reports whether this rank is still there.
func (w *Watcher) awaitVerdict() bool { return poll.Sleep(w.ctx, verdictTime) }

// isRefusal reports whether err is a call's that the peer's host, or a firewall, has answered in the peer's place.
func isRefusal(err error) bool {
	call, failed := errors.AsType[*session.Unreachable](err)
	return failed && call.Rejected
}

func wasReachedBefore(err error) bool {
	call, failed := errors.AsType[*session.Unreachable](err)
	return failed && call.ReachedBefore
}

// CannotReach returns the fault for a call that has failed. It says nothing of whether peer is alive.
func (w *Watcher) CannotReach(peer int, err error) error {
	if session.IsExhaustion(err) {
		return backends.Faultf(backends.ErrSystem, []int{w.rank}, "rank %d cannot call rank %d: %v", w.rank, peer, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d cannot reach rank %d: %v; LCCL_SOCKET_IFNAME chooses the interfaces", w.rank, peer, err)
}

// GivesUp reports whether there is no point in calling peer again, after cause has ended a connection or a call:
// peer has left, or the clique has failed. In either case any failure has been recorded. It may take two seconds to tell.
func (w *Watcher) GivesUp(peer int, cause error) bool {
	switch {
	case w.hasFailed():
		return true
	case w.IsAway(peer),
		errors.Is(cause, io.EOF) && !w.isStillThere(peer),
		isRefusal(cause) && w.fateOf(peer) == unwatched && w.isSaidToBeAway(peer):
		w.awaitVerdict()
		return true
	}
	return false
}

func (w *Watcher) hasFailed() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.report != nil
}

// MayComeBack reports whether peer, which a call has failed to reach for cause, may be alive and only cut off.
// A rank that this one does not watch is taken to have ended if its host refuses the call. Its watchers have the proof.
func (w *Watcher) MayComeBack(peer int, cause error) bool {
	fate := w.fateOf(peer)
	return fate == watched || fate == broken || fate != left && fate != died && !isRefusal(cause)
}

// isSaidToBeAway asks the one rank that is sure to know whether peer has left: the nearest before it that has not.
func (w *Watcher) isSaidToBeAway(peer int) bool {
	size := len(w.fates)
	for distance := 1; (peer+size-distance)%size != w.rank; distance++ {
		if before := (peer + size - distance) % size; !w.IsAway(before) {
			if away, err := w.awayAfter(before); err == nil {
				return away >= distance
			} else if !isRefusal(err) && !errors.Is(err, io.EOF) {
				return false
			}
		}
	}
	return w.IsAway(peer)
}

// awayAfter returns the count in peer's welcome.
func (w *Watcher) awayAfter(peer int) (int, error) {
	ctx, cancel := context.WithTimeout(w.ctx, proofTime)
	defer cancel()
	conn, err := w.network.Watch(ctx, peer)
	if err != nil {
		return 0, err
	}
	defer closeWith(ctx, watchConn{conn})()
	for {
		switch kind, body, err := readNotice(conn); {
		case err != nil:
			return 0, err
		case kind == welcome && len(body) >= 4:
			return int(binary.LittleEndian.Uint32(body)), nil
		}
	}
}

// isStillThere reports whether peer is seen to be in the clique, after a sign that it is not.
func (w *Watcher) isStillThere(peer int) bool {
	ctx, cancel := context.WithTimeout(w.ctx, proofTime)
	defer cancel()
	if !w.Watches(peer) {
		_, err := w.Ask(ctx, peer)
		return err == nil
	}
	for w.Watches(peer) {
		if !poll.Sleep(ctx, proofPause) {
			return w.ctx.Err() == nil
		}
	}
	return false
}

// Ask returns peer's [Progress.Status].
func (w *Watcher) Ask(ctx context.Context, peer int) ([]byte, error) {
	conn, err := w.network.Inquire(ctx, peer)
	if err != nil {
		return nil, err
	}
	defer closeWith(ctx, conn)()
	return io.ReadAll(io.LimitReader(conn, maxNotice))
}
