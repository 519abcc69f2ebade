package consensus

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"time"

	"lccl/backends"
	"lccl/internal/ranks"
)

// lead is one attempt of the leader's.
func (m *agreement) lead(ctx context.Context, lower []answer) (*Proposal, error) {
	higher, err := m.callEach(ctx, m.rank+1, m.size, false)
	if err != nil {
		return nil, err
	}
	defer closeAll(higher)
	answers := slices.Concat(lower, []answer{{rank: m.rank, message: message{Proposal: m.prepared}}}, higher)
	var (
		followers    party
		came, silent []int
	)
	gone := map[int]bool{}
	for _, a := range answers {
		if a.session != nil {
			followers = append(followers, a.session)
			for _, rank := range a.Ranks {
				gone[rank] = true
			}
		}
	}
	for _, a := range answers {
		switch {
		case a.session != nil || a.rank == m.rank:
			came = append(came, a.rank)
		case !gone[a.rank] && !slices.Contains(m.Excluded, a.rank) && !m.Gone(a.rank):
			silent = append(silent, a.rank)
		}
	}

	verdict := verdictAmong(answers)
	if verdict == nil {
		verdict = unanimous(answers, came)
		if objection := m.objection(came, silent, verdict == nil); objection != nil {
			followers.announce(ctx, *objection)
			return nil, objection.refusal(m.rank)
		}
	}
	if verdict == nil {
		verdict = &Proposal{Nonce: rand.Text(), Members: came, Missing: len(silent)+len(m.Excluded) > 0}
		if m.cause = m.propose(ctx, verdict, followers); m.cause != nil {
			m.prepared = nil // or the next attempt would give the verdict that this one could not
			m.failures++
			return nil, errAgain
		}
	}
	followers.announce(context.WithoutCancel(ctx), message{Kind: decided, Proposal: verdict})
	return verdict, nil
}

// objection returns why those that came cannot go on, if they cannot.
func (m *agreement) objection(came, silent []int, afresh bool) *message {
	if !slices.Equal(came, m.failedMembers) {
		m.failedMembers, m.failures = came, 0
	}
	switch {
	case afresh && m.Superseded():
		return &message{Kind: excluded}
	case len(came) < len(silent) || len(came) == len(silent) && silent[0] < came[0]:
		return &message{Kind: outnumbered, Ranks: silent}
	case m.failures == attempts:
		return &message{Kind: defeated, Text: shorten(m.cause)}
	}
	return nil
}

// refusal returns rank's error for an objection.
func (o message) refusal(rank int) error {
	if o.Kind == excluded {
		return leftOut(rank)
	}
	if o.Kind == defeated {
		return backends.Faultf(backends.ErrAborted, nil, "the ranks that are left cannot connect: %s", o.Text)
	}
	return backends.Faultf(backends.ErrTimeout, o.Ranks, "no answer from %s, and too few ranks came to be sure that "+
		"those do not go on by themselves, and have not already; if you know that, exclude them", ranks.List(o.Ranks))
}

// unanimous returns the proposal for which all its members that came are prepared, if there is one.
func unanimous(answers []answer, came []int) *Proposal {
	seen := map[string]bool{}
	for _, rank := range came {
		proposal := answers[rank].Proposal
		if proposal == nil || seen[proposal.Nonce] {
			continue
		}
		seen[proposal.Nonce] = true
		if !slices.ContainsFunc(proposal.Members, func(member int) bool {
			_, present := slices.BinarySearch(came, member)
			theirs := answers[member].Proposal
			return present && (theirs == nil || theirs.Nonce != proposal.Nonce)
		}) {
			return proposal
		}
	}
	return nil
}

// propose returns when all of proposal's members are prepared for it.
func (m *agreement) propose(ctx context.Context, proposal *Proposal, followers party) error {
	m.prepared = nil
	ctx, stop := followers.whileConnected(ctx, m.Patience)
	defer stop()
	followers.announce(ctx, message{Kind: proposed, Proposal: proposal})
	err := m.Build(ctx, *proposal, func() error {
		err := followers.await(ctx, listening)
		if err == nil {
			followers.announce(ctx, message{Kind: listening})
		}
		return err
	})
	if err != nil {
		return err
	}
	m.prepared = proposal
	return cmp.Or(followers.await(ctx, ready), context.Cause(ctx))
}

// follow is one attempt of a leader's, as another rank sees it.
func (m *agreement) follow(ctx context.Context, leader *session) (*Proposal, error) {
	// The leader may use up its own patience at each step.
	limit := m.Patience + 2*grace
	leader.send(ctx, message{Kind: here, Proposal: m.prepared, Ranks: m.provenGone()})
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	news, _ := leader.receive(waiting, proposed, decided, excluded, outnumbered, defeated) // with an error it has no kind
	if news.Kind == proposed && slices.Contains(news.Proposal.Members, m.rank) {
		if err := m.accept(ctx, news.Proposal, leader, limit); err != nil {
			leader.send(ctx, message{Kind: failed, Text: shorten(err)})
			return nil, errAgain
		}
		leader.send(ctx, message{Kind: ready})
		news = m.awaitVerdict(ctx, leader, limit)
	}
	switch news.Kind {
	case decided:
		return news.Proposal, nil
	case excluded, outnumbered, defeated:
		return nil, news.refusal(m.rank)
	default:
		return nil, errAgain
	}
}

// provenGone returns the ranks that this one can tell a leader are gone.
func (m *agreement) provenGone() (gone []int) {
	for rank := range m.size {
		if m.Gone(rank) {
			gone = append(gone, rank)
		}
	}
	// One of them may have gone on with a verdict that this rank missed. It left
	// its mark before it ended, but the leader may not have seen that yet.
	if m.Superseded() {
		return nil
	}
	return gone
}

// awaitVerdict returns a prepared follower's verdict, or a message of no kind. If the leader
// stops half way through announcing it, a rank that has it is asked: that one is already waiting for this.
func (m *agreement) awaitVerdict(ctx context.Context, leader *session, limit time.Duration) message {
	const lookEvery = 100 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for overdue := false; !overdue; {
		overdue = m.Superseded()
		look, cancel := context.WithTimeout(ctx, lookEvery)
		news, err := leader.receive(look, decided)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return news
		}
	}
	answers, _ := m.callEach(ctx, 0, m.size, false) // the next attempt will meet the same error
	defer closeAll(answers)
	if verdict := verdictAmong(answers); verdict != nil {
		return message{Kind: decided, Proposal: verdict}
	}
	return message{}
}

// accept prepares a follower for proposal.
func (m *agreement) accept(ctx context.Context, proposal *Proposal, leader *session, limit time.Duration) error {
	m.prepared = nil
	ctx, stop := party{leader}.whileConnected(ctx, limit)
	defer stop()
	err := m.Build(ctx, *proposal, func() error {
		leader.send(ctx, message{Kind: listening})
		return party{leader}.await(ctx, listening)
	})
	if err == nil {
		m.prepared = proposal
	}
	return err
}

// A party is the sessions of one attempt.
type party []*session

// await returns once each has sent a message of that kind.
func (p party) await(ctx context.Context, news kind) error {
	for _, l := range p {
		if _, err := l.receive(ctx, news); err != nil {
			return err
		}
	}
	return nil
}

func (p party) announce(ctx context.Context, news message) {
	var sends sync.WaitGroup
	for _, l := range p {
		sends.Go(func() { l.send(ctx, news) })
	}
	sends.Wait()
}

// whileConnected returns a context that ends after limit, or when a session breaks.
func (p party) whileConnected(ctx context.Context, limit time.Duration) (_ context.Context, stop func()) {
	ctx, expire := context.WithTimeout(ctx, limit)
	ctx, cancel := context.WithCancelCause(ctx)
	var watchers sync.WaitGroup
	for _, l := range p {
		watchers.Go(func() {
			select {
			case <-l.broken:
				cancel(l.err)
			case <-ctx.Done():
			}
		})
	}
	return ctx, func() {
		cancel(nil)
		expire()
		watchers.Wait()
	}
}
