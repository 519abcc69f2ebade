package lccl

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/membership/consensus"
	"lccl/internal/poll"
)

// succession is the part of a communicator that deals with shrinking.
type succession struct {
	// shrinkListeners has this communicator's, then those of its forebears that are still needed.
	shrinkListeners []*consensus.Listener

	running sync.Mutex // held by Shrink
	shrunk  bool
	closing context.Context
	stop    context.CancelCauseFunc
}

func (c *communicator) Shrink(ctx context.Context, excluded []int, patience time.Duration) (backends.Shrunk, error) {
	s := &c.succession
	if !s.running.TryLock() {
		return backends.Shrunk{}, backends.Faultf(backends.ErrInvalid, nil, "another thread is shrinking the group")
	}
	defer s.running.Unlock()
	if s.shrunk {
		return backends.Shrunk{}, backends.Faultf(backends.ErrInvalid, nil, "the group has been shrunk already")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.closing, func() { cancel(context.Cause(s.closing)) })()
	cause := context.Cause(s.closing)
	if cause == nil {
		_ = c.health.Check() // a death that has yet to be noticed is the better cause
		cause = c.health.Fail(backends.Faultf(backends.ErrAborted, []int{c.rank}, "rank %d is shrinking the group", c.rank))
	}
	if errors.Is(cause, backends.ErrClosed) {
		return backends.Shrunk{}, cause
	}

	own := s.shrinkListeners[0]
	if own.StopListening == nil {
		server, err := own.ListenLocally(c.secret())
		if err != nil {
			return backends.Shrunk{}, err
		}
		own.StopListening = server.Close
	}
	built := candidates{}
	defer built.close()
	proposal, err := own.Run(ctx, consensus.Plan{
		Excluded: slices.Clone(excluded), Patience: patience, Call: c.callSurvivor, Gone: c.isGone, Superseded: c.superseded,
		Build: func(ctx context.Context, proposal consensus.Proposal, barrier func() error) error {
			built.abandon()
			next, err := c.buildSuccessor(ctx, proposal, barrier)
			if err == nil {
				built[proposal.Nonce] = next
			}
			return err
		},
	})
	if err != nil {
		return backends.Shrunk{}, err
	}
	return backends.Shrunk{Communicator: c.handOver(proposal, built), Members: proposal.Members, Name: proposal.Nonce}, nil
}

// candidates are the successors that one Shrink has built, by their proposals' nonces.
type candidates map[string]*communicator

// abandon says that this rank goes on in none of them. Another may have had the verdict for one,
// and must not take this rank's end for a reason to go on from there without a majority.
func (built candidates) abandon() {
	for _, c := range built {
		c.leaveOutAllBut(nil)
	}
}

func (built candidates) close() {
	built.abandon()
	for _, c := range built {
		_ = c.Close() // it was never used, so nothing can be lost
	}
}

// maxForebears bounds the earlier cliques for which a rank goes on listening. A rank that
// was left out of an older one hears nothing, and so is too few to go on.
const maxForebears = 4

// handOver takes the verdict's successor out of built, and sees to it that no other clique goes on.
func (c *communicator) handOver(verdict consensus.Proposal, built candidates) *communicator {
	next, s := built[verdict.Nonce], &c.succession
	delete(built, verdict.Nonce)
	s.shrunk = true
	c.supersede()
	shrinkListeners := slices.Clone(s.shrinkListeners)
	for _, dropped := range built {
		dropped.supersede()
		dropped.succession.shrinkListeners[0].Drop()
		shrinkListeners = slices.Insert(shrinkListeners, 1, dropped.succession.shrinkListeners[0])
	}
	for i, st := range shrinkListeners[:min(len(shrinkListeners), maxForebears)] {
		// A rank that is missing now may not have heard the last verdict either, although it was in it.
		if st.AwaitsLatecomer = st.AwaitsLatecomer || verdict.Missing; i == 0 || st.AwaitsLatecomer {
			next.succession.shrinkListeners = append(next.succession.shrinkListeners, st.Retain())
		}
	}
	return next
}

// supersede leaves a mark for a rank that comes after the others have ended, and their listeners with them.
func (c *communicator) supersede() {
	if c.bus.Supersede(); c.network.Node != nil {
		c.network.Watcher.Supersede()
	}
}

func (c *communicator) superseded() bool {
	return c.bus.Superseded() || c.network.Node != nil && c.network.Watcher.Superseded()
}

// leaveOutAllBut comes before this rank does anything by which members could go on without the other ranks.
func (c *communicator) leaveOutAllBut(members []int) {
	var others []int
	for rank := range c.Size() {
		if _, isMember := slices.BinarySearch(members, rank); isMember {
			continue
		}
		if others = append(others, rank); c.network.IsLocal(rank) {
			c.bus.LeaveOut(c.placement.Local[rank])
		}
	}
	if c.network.Node != nil {
		c.network.Watcher.LeaveOut(others)
	}
}

// hasEnded reports whether a rank of this host has died or left.
func (c *communicator) hasEnded(peer int) bool {
	local := c.placement.Local[peer]
	return c.bus.Left(local) || c.bus.Died(local)
}

// isGone is a [consensus.Plan]'s Gone.
func (c *communicator) isGone(peer int) bool {
	if c.network.IsLocal(peer) {
		return c.hasEnded(peer) && !c.bus.LeftOutBy(c.placement.Local[peer])
	}
	return c.network.Watcher.Gone(peer)
}

func (c *communicator) callSurvivor(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
	if c.network.Node == nil {
		return c.succession.shrinkListeners[0].CallLocally(ctx, c.secret(), peer, func() bool { return c.hasEnded(peer) })
	}
	for pause := time.Duration(0); ; pause = min(2*pause+time.Millisecond, time.Second) {
		if c.isGone(peer) && !c.superseded() { // it has no verdict to tell, and its host may be slow to say so
			return nil, consensus.ErrEnded
		}
		conn, err := c.network.CallToShrink(ctx, peer)
		if err == nil {
			return conn, nil
		}
		fault := c.network.Watcher.CannotReach(peer, err)
		if errors.Is(fault, backends.ErrSystem) || c.superseded() || !c.mayComeBack(peer, err) {
			return nil, fault
		}
		if !poll.Sleep(ctx, pause) {
			return nil, fault
		}
	}
}

// mayComeBack reports whether peer, which a call has failed to reach for cause, is worth calling again.
// If it has ended, the proof of that may still be on its way, or this rank was stopped and has yet to read it.
func (c *communicator) mayComeBack(peer int, cause error) bool {
	if c.network.IsLocal(peer) {
		return !c.hasEnded(peer)
	}
	return c.network.Watcher.MayComeBack(peer, cause)
}

func (c *communicator) buildSuccessor(ctx context.Context, proposal consensus.Proposal, barrier func() error) (*communicator, error) {
	c.leaveOutAllBut(proposal.Members)
	b := c.childOf("shrink", []byte(proposal.Nonce), proposal.Members)
	defer b.Discard()
	if err := b.Listen(); err != nil {
		return nil, err
	}
	if err := barrier(); err != nil {
		return nil, err
	}
	next, err := connectChild(ctx, b)
	if err != nil {
		return nil, inParentsTerms(err, proposal.Members)
	}
	return next, nil
}
