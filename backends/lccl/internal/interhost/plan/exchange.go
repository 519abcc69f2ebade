package plan

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/tuning"
)

// exchange is a gather, scatter or all-to-all. The ranks agree that their
// balances add up to nothing; then each part goes straight to its rank.
func (p *Plan) exchange() {
	p.Sent, p.Expected = p.parts(p.in(), p.InCounts), p.parts(p.out(), p.OutCounts)
	switch p.Kind {
	case backends.Gather:
		p.Sent = p.onlyFor(p.Root, p.in())
	case backends.Scatter:
		p.Expected = p.onlyFor(p.Root, p.out())
	default:
	}
	longest := 0
	for r := range p.Sent {
		p.Balance += fingerprint.BalanceOf(p.rank, r, p.Sent[r].Size, p.Expected[r].Size)
		longest = max(longest, p.Sent[r].Size, p.Expected[r].Size)
	}
	p.agreement = func(s *Stage) {
		total := p.agreeOnReduction(s, Range{Balance, 0, backends.Uint64.Size()}, backends.Uint64, backends.Sum, backends.Sum)
		s.add(Step{Action: CheckBalance, DType: backends.Uint64, From: Span{total}})
	}

	// In place, a piece is copied away before its replacement comes. The peers' streams do not show it.
	piece := longest
	if p.InPlace {
		piece = max(tuning.FloorPowerOfTwo(p.tuning.Segment/len(p.Sent)), tuning.LargestElement)
	}
	p.Stages = 1 + max(tuning.CeilDiv(longest, piece), 1)
	p.data = func(s *Stage, index int) {
		if index == 0 {
			p.exchangeOnHost(s)
		}
		p.exchangeAcrossHosts(s, index*piece, piece)
	}
}

func (p *Plan) exchangeOnHost(s *Stage) {
	step := Step{Action: OnHost, Collective: backends.AllToAll, DType: p.DType}
	step.From, step.FromCounts = p.join(p.Sent, p.neighbors)
	step.To, step.ToCounts = p.join(p.Expected, p.neighbors)
	if len(p.neighbors) > 1 {
		s.add(step)
	} else {
		s.copy(step.To, step.From)
	}
}

// exchangeAcrossHosts moves bytes [offset, offset+piece) of each part.
func (p *Plan) exchangeAcrossHosts(s *Stage, offset, piece int) {
	for i := range p.Sent {
		r := (p.rank + i) % len(p.Sent)
		if p.placement.Host[r] == p.home {
			continue
		}
		out := p.Sent[r].window(offset, piece)
		if p.InPlace {
			held := s.scratch(Held, piece*len(p.Sent)).window(r*piece, out.Size)
			s.copy(spanOf(held), spanOf(out))
			out = held
		}
		s.send(r, out)
		s.recv(r, p.Expected[r].window(offset, piece), 0)
	}
	s.waitForAll()
}
