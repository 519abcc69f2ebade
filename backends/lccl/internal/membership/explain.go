package membership

import (
	"context"
	"errors"
	"io"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/bootstrap/session"
)

const (
	// verdictTime is how long a rank whose connection has broken waits for the news of why.
	// A peer that goes because another has failed must not be blamed in its place.
	verdictTime = 300 * time.Millisecond
	// ProofTime is how long the proof of a rank's end may take to follow a sign of it, such as a refused call.
	ProofTime = 2 * time.Second
	// proofPause is how often the proof is looked for.
	proofPause = 5 * time.Millisecond
)

// AwaitVerdict gives the news of a failure time to come, and reports whether this rank is still there.
func (w *Watcher) AwaitVerdict() bool { return sleep(w.ctx, verdictTime) }

// sleep reports whether d has passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func isExhaustion(err error) bool {
	call, failed := errors.AsType[*session.Unreachable](err)
	return failed && call.Exhausted
}

// CannotReach returns the fault for a call that has failed. It says nothing of whether peer is alive.
func (w *Watcher) CannotReach(peer int, err error) error {
	if isExhaustion(err) {
		return backends.Faultf(backends.ErrSystem, []int{w.rank}, "rank %d cannot call rank %d: %v", w.rank, peer, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d cannot reach rank %d: %v; LCCL_SOCKET_IFNAME chooses the interfaces", w.rank, peer, err)
}

func (w *Watcher) cutOff(peer int, err error) error {
	if !session.IsSilence(err) {
		return backends.Faultf(backends.ErrUnreachable, []int{peer},
			"rank %d was cut off from rank %d: their connection broke (%v)", peer, w.rank, err)
	}
	return backends.Faultf(backends.ErrUnreachable, []int{peer},
		"rank %d was cut off from rank %d: its host has not answered for %v (LCCL_HEARTBEAT_TIMEOUT)", peer, w.rank, w.silence)
}

// Explain returns the fault for a connection to peer that cause has ended, or kept from being made.
// It returns nil if that is because peer has died or left. It may take [ProofTime] to tell.
func (w *Watcher) Explain(peer int, cause error) error {
	call, failedCall := errors.AsType[*session.Unreachable](cause)
	switch {
	case isExhaustion(cause):
		return w.CannotReach(peer, cause)
	case w.HasLeft(peer):
		return nil
	case failedCall && (!call.Rejected || w.isStillThere(peer)):
		return w.CannotReach(peer, cause)
	case !failedCall && (session.IsSilence(cause) || w.isStillThere(peer)):
		return w.cutOff(peer, cause)
	}
	return nil
}

// isStillThere reports whether peer is seen to be in the clique, after a sign that it is not.
func (w *Watcher) isStillThere(peer int) bool {
	ctx, cancel := context.WithTimeout(w.ctx, ProofTime)
	defer cancel()
	if !w.Watches(peer) {
		_, err := w.Ask(ctx, peer)
		return err == nil
	}
	for w.Watches(peer) {
		if !sleep(ctx, proofPause) {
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
