package consensus

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"lccl/backends"
	"lccl/internal/poll"
)

// A Proposal names the members of the new clique.
type Proposal struct {
	// Nonce is different in every proposal.
	Nonce string
	// Members are the old ranks, ascending.
	Members []int
	// Missing is set if a rank that may be alive was left out.
	Missing bool
}

// A Plan is one rank's part in an agreement.
type Plan struct {
	// Excluded ranks count as gone.
	Excluded []int
	// Patience is how long to wait for a rank that is not gone, to come and then for each step.
	Patience time.Duration
	// Call connects to peer's [Acceptor], however long that takes to answer. An error
	// that is not [backends.ErrSystem] means that peer has ended, or is out of reach.
	Call func(ctx context.Context, peer int) (io.ReadWriteCloser, error)
	// Gone reports whether there is proof that peer has ended, and had not run Build for a proposal without this rank.
	Gone func(peer int) bool
	// Build makes this rank's share of the new clique, and calls barrier once it is listening for the other members.
	// The share must last until Run returns: a rank that closed it would seem gone from it.
	Build func(ctx context.Context, proposal Proposal, barrier func() error) error
	// Superseded reports whether the clique has the mark that others have gone on from it.
	Superseded func() bool
}

const (
	// grace is the least time that a rank has to answer.
	grace = time.Second
	// attempts bounds the proposals in a row that have the same members.
	attempts = 3
)

// errAgain ends one attempt, but not the agreement.
var errAgain = errors.New("try again")

// An agreement is one call of Run.
type agreement struct {
	Plan
	*Acceptor
	deadline time.Time // for a rank to come

	caller   *session // a leader that is yet to be answered
	prepared *Proposal

	// The leader's last failed attempts, which had the same members.
	failedMembers []int
	failures      int
	cause         error
}

func leftOut(rank int) error {
	return backends.Faultf(backends.ErrAborted, []int{rank}, "the other ranks have gone on without rank %d", rank)
}

// wave is how many lower ranks are looked for at once: a host's worth may be out of reach.
const wave = 8

// outlast fills in lower, and returns nothing, if no lower rank has come.
// If one has, it returns errAgain when that may have changed.
func (m *agreement) outlast(ctx context.Context, lower []answer) (*Proposal, error) {
	for below := m.rank; below > 0; below -= wave {
		answers, err := m.callEach(ctx, max(below-wave, 0), below, true)
		if err != nil {
			return nil, err
		}
		defer closeAll(answers)
		if verdict := verdictAmong(answers); verdict != nil {
			return verdict, nil
		}
		for _, a := range answers {
			if lower[a.rank] = a; a.session != nil {
				ctx, cancel := context.WithTimeout(ctx, m.Patience)
				defer cancel()
				if news, err := a.session.receive(ctx, decided); err == nil {
					return news.Proposal, nil
				}
				return nil, errAgain
			}
		}
	}
	return nil, ctx.Err()
}

// An answer is what came of calling a rank. It has no session if the rank has not come.
type answer struct {
	rank    int
	session *session
	message
}

// callEach calls ranks [from, to) at once. It stops at a verdict or, if one will do, at any answer.
func (m *agreement) callEach(ctx context.Context, from, to int, oneWillDo bool) ([]answer, error) {
	calling, cancel := context.WithTimeout(ctx, max(time.Until(m.deadline), grace))
	defer cancel()
	answers, errs := make([]answer, to-from), make([]error, to-from)
	var calls sync.WaitGroup
	for i := range answers {
		calls.Go(func() {
			answers[i], errs[i] = m.call(calling, from+i)
			if errs[i] != nil || answers[i].Kind == decided || oneWillDo && answers[i].session != nil {
				cancel()
			}
		})
	}
	calls.Wait()
	if err := cmp.Or(append(errs, ctx.Err())...); err != nil {
		closeAll(answers)
		return nil, err
	}
	return answers, nil
}

func (m *agreement) call(ctx context.Context, peer int) (answer, error) {
	a := answer{rank: peer}
	for peer != m.rank && !slices.Contains(m.Excluded, peer) && ctx.Err() == nil {
		conn, err := m.Call(ctx, peer)
		if errors.Is(err, backends.ErrSystem) {
			return a, err
		}
		if err != nil {
			break
		}
		l := newSession(conn, peer, m.size)
		if a.message, err = l.receive(ctx, here, decided, excluded); err == nil && a.Kind != excluded {
			a.session = l
			break
		}
		if l.close(); err == nil {
			return a, leftOut(m.rank)
		}
		// It hung up, and has probably gone. The pause is for if it has not.
		poll.Sleep(ctx, 10*time.Millisecond)
	}
	return a, nil
}

func verdictAmong(answers []answer) *Proposal {
	for _, a := range answers {
		if a.Kind == decided {
			return a.Proposal
		}
	}
	return nil
}

func closeAll(answers []answer) {
	for _, a := range answers {
		if a.session != nil {
			a.session.close()
		}
	}
}
