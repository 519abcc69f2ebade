package plan

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
)

// Every collective starts with the agreement: a collective on each host, an all-gather among
// the hosts' leaders in log2(hosts) steps (Bruck's), and a broadcast on each host. Each part compares
// fingerprints. A small operation's data travel with it, and that is the whole operation.

// A payload is the data that travel with an agreement.
type payload struct {
	// collect is the step that leaves this host's block with its leader. Its To is filled in.
	collect Step
	// size returns the bytes in a host's block.
	size func(host int) int
	// combine returns the step with which a leader makes result of every host's block.
	combine func(blocks []Range) Step
	// result is what the leaders then broadcast.
	result Range
}

// agree adds the agreement, with a payload unless that is nil.
func (p *Plan) agree(s *Stage, data *payload) {
	hosts := p.placement.Hosts
	first := Step{Action: OnHost, Collective: backends.Barrier}
	last := first
	// Blocks are kept in the order in which they arrive: this host's, then the next's, and so on round.
	offsets := make([]int, len(hosts)+1)
	blocks := func(from, to int) Range { return Range{Blocks, offsets[from], offsets[to] - offsets[from]} }
	if data != nil {
		for i := range hosts {
			offsets[i+1] = offsets[i] + data.size((p.home+i)%len(hosts))
		}
		if first = data.collect; p.isLeader() {
			s.scratch(Blocks, offsets[len(hosts)])
			first.To = spanOf(blocks(0, 1))
		}
		result := spanOf(data.result)
		last = Step{Action: OnHost, Collective: backends.Broadcast, DType: first.DType, From: result, To: result}
	}

	s.add(first)
	for have := 1; have < len(hosts) && p.isLeader(); have *= 2 {
		more := min(have, len(hosts)-have)
		to, from := hosts[(p.home+len(hosts)-have)%len(hosts)][0], hosts[(p.home+have)%len(hosts)][0]
		swap(s, to, blocks(0, more), from, blocks(have, have+more))
	}
	if data != nil && p.isLeader() && data.result.Size > 0 {
		byHost := make([]Range, len(hosts))
		for i := range hosts {
			byHost[(p.home+i)%len(hosts)] = blocks(i, i+1)
		}
		s.add(data.combine(byHost))
	}
	if len(p.neighbors) > 1 {
		s.add(last)
	}
	s.add(Step{Action: Agreed})
}

// swap adds one step among the leaders. The size of what comes in follows from
// the fingerprint, so nothing after that is read unless it matches.
func swap(s *Stage, to int, out Range, from int, in Range) {
	header := s.newTransfer()
	s.send(to, Range{Ours, 0, fingerprint.Size})
	s.send(to, out)
	s.recv(from, Range{Theirs, 0, fingerprint.Size}, header)
	s.wait(header)
	s.add(Step{Action: Compare, Peer: from})
	s.recv(from, in, 0)
	s.waitForAll()
}

func (p *Plan) barrier() { p.agreement = func(s *Stage) { p.agree(s, nil) } }

// agreeOnReduction adds an agreement that all-reduces from, and returns where the result will be.
func (p *Plan) agreeOnReduction(s *Stage, from Range, dtype backends.DType, onHost, acrossHosts backends.ReduceOp) Range {
	result := s.scratch(Result, from.Size)
	p.agree(s, &payload{
		collect: Step{Action: OnHost, Collective: backends.Reduce, DType: dtype, Op: onHost, From: spanOf(from)},
		size:    func(int) int { return from.Size },
		combine: func(blocks []Range) Step {
			return Step{Action: Reduce, DType: dtype, Op: acrossHosts, From: blocks, To: Span{result}}
		},
		result: result,
	})
	return result
}

func (p *Plan) smallReduction() {
	acrossHosts := p.acrossHosts(p.placement)
	p.agreement = func(s *Stage) {
		result := p.agreeOnReduction(s, p.in(), p.DType, p.Op, acrossHosts)
		if p.Kind == backends.ReduceScatter {
			result = p.parts(result, p.InCounts)[p.rank]
		}
		s.copy(spanOf(p.out()), spanOf(result))
	}
}

// agreeOnGather adds an agreement that puts the ranks' parts end to end, host by host, and returns where.
// This rank's is mine.
func (p *Plan) agreeOnGather(s *Stage, parts []Range, mine Range) Range {
	_, counts := p.join(parts, p.neighbors)
	result := s.scratch(Result, Span(parts).Size())
	p.agree(s, &payload{
		collect: Step{Action: OnHost, Collective: backends.Gather, DType: p.DType, From: spanOf(mine), ToCounts: p.ifLeader(counts)},
		size: func(host int) (size int) {
			for _, r := range p.placement.Hosts[host] {
				size += parts[r].Size
			}
			return size
		},
		combine: func(blocks []Range) Step {
			return Step{Action: Copy, DType: backends.Uint8, From: spanOf(blocks...), To: Span{result}}
		},
		result: result,
	})
	return result
}

func (p *Plan) smallAllGather() {
	p.agreement = func(s *Stage) {
		parts := p.parts(p.out(), p.OutCounts)
		result := p.agreeOnGather(s, parts, p.in())
		byHost, _ := p.join(parts, slices.Concat(p.placement.Hosts...))
		s.copy(byHost, spanOf(result))
	}
}

// smallBroadcast is an all-gather to which only the root gives anything.
func (p *Plan) smallBroadcast() {
	p.agreement = func(s *Stage) {
		parts := p.onlyFor(p.Root, p.in())
		if result := p.agreeOnGather(s, parts, parts[p.rank]); p.rank != p.Root {
			s.copy(spanOf(p.out()), spanOf(result))
		}
	}
}
