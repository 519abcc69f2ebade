package plan

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/tuning"
)

// exchange is a gather, scatter or all-to-all. Each part goes straight to its rank,
// which takes it once the ranks have agreed that their balances add up to nothing.
func (p *Plan) exchange() {
	p.Sent, p.Expected = p.parts(p.in(), p.InCounts), p.parts(p.out(), p.OutCounts)
	switch p.Kind {
	case backends.Gather:
		p.Sent = p.onlyFor(p.Root, p.in())
	case backends.Scatter:
		p.Expected = p.onlyFor(p.Root, p.out())
	}
	longest := 0
	for r := range p.Sent {
		p.Balance += fingerprint.BalanceOf(p.rank, r, p.Sent[r].Size, p.Expected[r].Size)
		longest = max(longest, p.Sent[r].Size, p.Expected[r].Size)
	}
	p.agreement = func(s *builder) {
		sum := Step{Action: Reduce, DType: backends.Uint64, Op: backends.Sum}
		p.agreeOnReduction(s, Range{Balance, 0, backends.Uint64.Size()}, backends.Sum, sum)
	}

	// In place, a piece is copied away before its replacement comes. The peers' streams do not show it.
	piece := longest
	if p.InPlace {
		piece = p.tuning.Slice(len(p.Sent))
	}
	p.Segments = 1 + max(tuning.CeilDiv(longest, piece), 1)
	p.data = func(s *builder, index int) {
		p.exchangeAcrossHosts(s, index*piece, piece)
		if s.enter(Deliver); index == 0 {
			p.exchangeOnHost(s, p.DType, p.Sent, p.Expected)
		}
		s.wait(First)
	}
}

// remotePeers returns the ranks of other hosts, from the one after this, so that all do not start with the same.
func (pl *Planner) remotePeers() (peers []int) {
	for i := range pl.placement.Size() {
		if r := (pl.rank + i) % pl.placement.Size(); pl.placement.Host[r] != pl.home {
			peers = append(peers, r)
		}
	}
	return peers
}

// exchangeAcrossHosts posts bytes [offset, offset+piece) of each part.
func (p *Plan) exchangeAcrossHosts(s *builder, offset, piece int) {
	peers := p.remotePeers()
	for _, r := range peers {
		out := p.Sent[r].window(offset, piece)
		if p.InPlace {
			staged := s.take(Staging, out.Size)
			s.copy(spanOf(staged), spanOf(out))
			out = staged
		}
		s.send(r, p.firstTag(), out, First)
	}
	s.enter(Receive)
	s.add(Step{Action: AwaitAgreement})
	for _, r := range peers {
		s.recv(r, p.firstTag(), p.Expected[r].window(offset, piece), First)
	}
}

func (pl *Planner) exchangeOnHost(s *builder, dtype backends.DType, sent, expected []Range) {
	step := Step{Action: OnHost, Collective: backends.AllToAll, DType: dtype}
	step.From, step.FromCounts = join(sent, pl.neighbors, dtype)
	step.To, step.ToCounts = join(expected, pl.neighbors, dtype)
	if len(pl.neighbors) > 1 {
		s.add(step)
	} else {
		s.copy(step.To, step.From)
	}
}

// Diagnosis returns the steps that follow a CheckBalance that has failed. To find the pair of ranks
// that disagree, each tells each what it would have sent. The steps end only with an error.
func (p *Plan) Diagnosis() []Step {
	const width = 8
	n := p.placement.Size()
	ours, theirs := p.parts(Range{Lengths, 0, width * n}, nil), p.parts(Range{Lengths, width * n, width * n}, nil)
	s, peers := &builder{Segment: new(Segment), phase: Deliver}, p.remotePeers()
	for _, r := range peers {
		s.send(r, lengthsTag, ours[r], First)
		s.recv(r, lengthsTag, theirs[r], First)
	}
	p.exchangeOnHost(s, backends.Int64, ours, theirs)
	s.wait(First)
	s.add(Step{Action: CheckLengths})
	// Another rank has found the pair. Nothing more comes on this stream, so its report ends the wait.
	s.recv(peers[0], lengthsTag, theirs[peers[0]], First)
	s.wait(First)
	return s.Steps[Deliver]
}
