package lccl

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/muster"
	"lccl/backends/lccl/internal/tcp"
)

// A station is where the other ranks find this one when a clique is shrunk. It
// outlives its communicator while a successor needs it to tell them the outcome.
type station struct {
	post  *muster.Post
	users atomic.Int32
	// stopListening is nil until a rank that has no port first comes to a muster.
	stopListening func()
	// awaitsLatecomer is set if a rank that may be alive has not heard the outcome.
	awaitsLatecomer bool
}

func newStation(rank, size int) *station {
	s := &station{post: muster.NewPost(rank, size)}
	return s.retain()
}

func (s *station) retain() *station {
	s.users.Add(1)
	return s
}

func (s *station) release() {
	if s.users.Add(-1) == 0 {
		if s.post.Close(); s.stopListening != nil {
			s.stopListening()
		}
	}
}

// succession is the part of a communicator that deals with shrinking.
type succession struct {
	// stations has this communicator's, then those of its forebears that are still needed.
	stations []*station

	running sync.Mutex // held by Shrink
	shrunk  bool
	closing context.Context
	stop    context.CancelCauseFunc
}

// end makes Shrink return, now and from now on.
func (s *succession) end(cause error) {
	s.stop(cause)
	s.running.Lock()
	defer s.running.Unlock()
	s.shrunk = false // so that the cause is what a later Shrink reports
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
		_ = c.health.check() // a death that has yet to be noticed is the better cause
		cause = c.health.fail(backends.Faultf(backends.ErrAborted, []int{c.rank}, "rank %d is shrinking the group", c.rank))
	}
	if errors.Is(cause, backends.ErrClosed) {
		return backends.Shrunk{}, cause
	}

	own := s.stations[0]
	if own.stopListening == nil {
		gate, err := own.post.ListenLocally(c.secret())
		if err != nil {
			return backends.Shrunk{}, err
		}
		own.stopListening = gate.Close
	}
	built := candidates{}
	defer built.close()
	roster, err := own.post.Run(ctx, muster.Plan{
		Excluded: slices.Clone(excluded), Patience: patience, Call: c.callSurvivor, Superseded: c.superseded,
		Build: func(ctx context.Context, roster muster.Roster, share muster.Share) error {
			next, err := c.buildSuccessor(ctx, roster, share)
			if err == nil {
				built[roster.Nonce] = next
			}
			return err
		},
	})
	if err != nil {
		return backends.Shrunk{}, err
	}
	return backends.Shrunk{Communicator: c.handOver(roster, built), Members: roster.Members, Name: roster.Nonce}, nil
}

// candidates are the successors that one Shrink has built, by their rosters' nonces.
type candidates map[string]*communicator

func (built candidates) close() {
	for _, c := range built {
		_ = c.Close() // it was never used, so nothing can be lost
	}
}

// handOver takes the verdict's successor out of built, and sees to it that no other clique goes on.
func (c *communicator) handOver(verdict muster.Roster, built candidates) *communicator {
	next, s := built[verdict.Nonce], &c.succession
	delete(built, verdict.Nonce)
	s.shrunk = true
	c.supersede()
	stations := slices.Clone(s.stations)
	for _, dropped := range built {
		dropped.supersede()
		dropped.succession.stations[0].post.Drop()
		stations = append(stations, dropped.succession.stations[0])
	}
	for i, st := range stations {
		// A rank that is missing now may not have heard the last verdict either, although it was in it.
		if st.awaitsLatecomer = st.awaitsLatecomer || verdict.Missing; i == 0 || st.awaitsLatecomer {
			next.succession.stations = append(next.succession.stations, st.retain())
		}
	}
	return next
}

// supersede leaves a mark for a rank that comes after the others have ended, and their stations with them.
func (c *communicator) supersede() {
	if c.bus.Supersede(); c.remote != nil {
		c.remote.node.Supersede()
	}
}

func (c *communicator) superseded() bool {
	return c.bus.Superseded() || c.remote != nil && c.remote.node.Superseded()
}

func (c *communicator) secret() auth.Secret {
	return auth.NewSecret(c.clique.ID, c.settings.passphrase)
}

func (c *communicator) callSurvivor(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
	post := c.succession.stations[0].post
	if c.remote == nil {
		return post.CallLocally(ctx, c.secret(), peer, func() bool { return c.bus.Left(peer) || c.bus.Died(peer) })
	}
	conn, err := c.remote.node.Muster(ctx, peer)
	if errors.Is(err, tcp.ErrGone) {
		err = muster.ErrGone
	}
	return conn, err
}

func (c *communicator) buildSuccessor(ctx context.Context, roster muster.Roster, share muster.Share) (*communicator, error) {
	b := c.childOf("shrink", []byte(roster.Nonce), roster.Members)
	defer b.discard()
	var mine contact
	if len(b.placement.hosts) > 1 {
		var err error
		if mine, err = b.ownContact(); err != nil {
			return nil, err
		}
	}
	encoded, _ := json.Marshal(mine) // addresses and a string cannot fail
	all, err := share(encoded)
	if err != nil {
		return nil, err
	}
	next, err := b.connectChild(ctx, decodeContacts(all))
	if err != nil {
		return nil, inParentsTerms(err, roster.Members)
	}
	return next, nil
}
