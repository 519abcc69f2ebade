package consensus

import (
	"context"
	"errors"
	"time"
)

// Run takes part in an agreement, and returns the verdict, for which Build has succeeded.
// After an error it may be called again, but not while it is running.
func (p *Acceptor) Run(ctx context.Context, plan Plan) (Proposal, error) {
	m := &agreement{Plan: plan, Acceptor: p, deadline: time.Now().Add(plan.Patience)}
	m.Patience = max(m.Patience, grace)
	defer p.attend(plan.Excluded)()
	verdict, err := p.current().verdict, errAgain
	for verdict == nil && errors.Is(err, errAgain) && ctx.Err() == nil {
		verdict, err = m.attempt(ctx)
	}
	if m.caller != nil {
		m.caller.close()
	}
	if verdict != nil {
		p.change(func(s *state) { s.verdict = verdict })
		if m.prepared != nil && m.prepared.Nonce == verdict.Nonce {
			return *verdict, nil
		}
		err = leftOut(p.rank)
	} else if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return Proposal{}, err
}

// attempt follows the leader that has called, or else leads if no lower rank is left to.
// A new call ends it: the caller has given up on this rank's leader, or outranks it.
func (m *agreement) attempt(ctx context.Context) (verdict *Proposal, err error) {
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	leader, ended := m.caller, make(chan struct{})
	m.caller = nil
	go func() {
		defer close(ended)
		if leader != nil {
			defer leader.close()
			verdict, err = m.follow(ctx, leader)
			return
		}
		lower := make([]answer, m.rank)
		if verdict, err = m.outlast(ctx, lower); verdict == nil && err == nil {
			verdict, err = m.lead(ctx, lower)
		}
	}()
	select {
	case m.caller = <-m.calls:
		interrupt()
		<-ended
		return verdict, errAgain
	case <-ended:
		return verdict, err
	}
}
