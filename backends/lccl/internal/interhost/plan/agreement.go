package plan

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/transport"
)

// Every collective starts with the agreement: a collective on each host, an all-gather among the hosts'
// leaders, and a broadcast on each host. Each part compares fingerprints. A small operation's data travel
// with it, and that is the whole operation. The all-gather is Bruck's, with a radix so large that it mostly has one step.

// HeaderSize is that of what a leader sends first: its fingerprint, and a byte that says whether the collective is held.
const HeaderSize = fingerprint.Size + 1

// The tags of the streams. Each has connections of its own, so as few as possible are used.
const (
	agreementTag transport.Tag = iota
	firstStepTag
	secondStepTag
	confirmationTag
	lengthsTag

	// Tags is how many there are.
	Tags
)

// firstTag returns the tag of a large operation's first step. That follows the fingerprints on their
// stream, unless the agreement has further steps, which must not be behind data that wait for its end.
func (pl *Planner) firstTag() transport.Tag {
	if len(pl.placement.Hosts) <= pl.tuning.Radix {
		return agreementTag
	}
	return firstStepTag
}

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

// agree adds the agreement, with a payload unless that is nil, and goes on to the phase Deliver.
func (p *Plan) agree(s *builder, data *payload) {
	hosts := p.placement.Hosts
	first := Step{Action: OnHost, Collective: backends.Barrier}
	last := first
	// Blocks are kept in the order in which they arrive: this host's, then the next's, and so on round.
	offsets := make([]int, len(hosts)+1)
	var all Range
	blocks := func(from, to int) Range { return all.window(offsets[from], offsets[to]-offsets[from]) }
	if data != nil {
		for i := range hosts {
			offsets[i+1] = offsets[i] + data.size((p.home+i)%len(hosts))
		}
		if first = data.collect; p.isLeader() {
			all = s.take(Staging, offsets[len(hosts)])
			first.To = spanOf(blocks(0, 1))
		}
		result := spanOf(data.result)
		last = Step{Action: OnHost, Collective: backends.Broadcast, DType: first.DType, From: result, To: result}
	}

	alone := len(p.neighbors) == 1
	if !alone || first.Op == backends.PremulSum {
		s.add(first)
	} else {
		s.copy(first.To, first.From)
	}
	for have := 1; have < len(hosts) && p.isLeader(); have *= p.tuning.Radix {
		p.swap(s, have, blocks)
	}
	if data != nil && p.isLeader() && data.result.Size > 0 {
		byHost := make([]Range, len(hosts))
		for i := range hosts {
			byHost[(p.home+i)%len(hosts)] = blocks(i, i+1)
		}
		s.add(data.combine(byHost))
	}
	// A rank that is alone knows already. Its later segments need not wait until earlier operations are delivered.
	knows := alone && !p.Kind.Traits().Pairwise
	if alone {
		s.add(Step{Action: Confirm})
	}
	if knows {
		s.add(Step{Action: Agreed})
	}
	s.enter(Deliver)
	s.wait(Second)
	if !alone {
		s.add(last)
		s.add(Step{Action: Confirm})
	}
	if p.Kind.Traits().Pairwise {
		s.add(Step{Action: CheckBalance, DType: backends.Uint64, From: Span{data.result}})
	}
	if !knows {
		s.add(Step{Action: Agreed})
	}
}

// swap adds one step among the leaders, each of which has the blocks of that many hosts. A rank that
// disagrees may send fewer bytes than expected, so its fingerprint is compared before they are waited for.
func (p *Plan) swap(s *builder, have int, blocks func(from, to int) Range) {
	end := min(have*p.tuning.Radix, len(p.placement.Hosts))
	for distance := have; distance < end; distance += have {
		to := p.leaderAt(-distance)
		s.send(to, agreementTag, Range{Ours, 0, HeaderSize}, Second)
		s.send(to, agreementTag, blocks(0, min(have, end-distance)), Second)
	}
	s.enter(Receive)
	compare := Step{Action: Compare}
	for distance := have; distance < end; distance += have {
		from, theirs := p.leaderAt(distance), s.take(Inbox, HeaderSize)
		s.recv(from, agreementTag, theirs, Fingerprints)
		s.recv(from, agreementTag, blocks(distance, min(distance+have, end)), First)
		compare.Peers, compare.From = append(compare.Peers, from), append(compare.From, theirs)
	}
	s.enter(Combine)
	s.wait(Fingerprints)
	s.add(compare)
	s.wait(First)
}

// leaderAt returns the leader of the host that is so many after this one, round the ring.
func (pl *Planner) leaderAt(distance int) int {
	hosts := pl.placement.Hosts
	return hosts[(pl.home+len(hosts)+distance)%len(hosts)][0]
}

// Confirmation returns the steps of a barrier, which a rank takes once it, and its host, no longer hold the collective.
//
// A collective that is held may yet be forgotten, so that a callback's can come first. In a program that issues that
// one from a callback on only some ranks, the others would take the held one's data for it. Nothing that a rank
// sends ahead can show this, so no rank may use the data until it has heard that all have released the collective.
func (p *Plan) Confirmation() []Step {
	s, token, hosts := &builder{Segment: new(Segment)}, Range{Token, 0, 1}, len(p.placement.Hosts)
	for have := 1; have < hosts && p.isLeader(); have *= p.tuning.Radix {
		for distance := have; distance < min(have*p.tuning.Radix, hosts); distance += have {
			s.send(p.leaderAt(-distance), confirmationTag, token, Fingerprints)
			s.recv(p.leaderAt(distance), confirmationTag, token, Fingerprints)
		}
		s.wait(Fingerprints)
	}
	if len(p.neighbors) > 1 {
		s.add(Step{Action: OnHost, Collective: backends.Barrier})
	}
	return s.Steps[s.phase]
}

func (p *Plan) barrier() { p.agreement = func(s *builder) { p.agree(s, nil) } }

// agreeOnReduction adds an agreement that all-reduces from, and returns where the result will be.
func (p *Plan) agreeOnReduction(s *builder, from Range, onHost backends.ReduceOp, acrossHosts Step) Range {
	result := s.take(Staging, from.Size)
	p.agree(s, &payload{
		collect: Step{Action: OnHost, Collective: backends.Reduce, DType: acrossHosts.DType, Op: onHost, From: spanOf(from)},
		size:    func(int) int { return from.Size },
		combine: func(blocks []Range) Step {
			acrossHosts.From, acrossHosts.To = blocks, Span{result}
			return acrossHosts
		},
		result: result,
	})
	return result
}

func (p *Plan) smallReduction() {
	p.agreement = func(s *builder) {
		result := p.agreeOnReduction(s, p.in(), p.Op, p.acrossHosts(p.placement))
		if p.Kind == backends.ReduceScatter {
			result = p.parts(result, p.InCounts)[p.rank]
		}
		s.copy(spanOf(p.out()), spanOf(result))
	}
}

// agreeOnGather adds an agreement that puts the ranks' parts end to end, host by host, and returns where.
// This rank's is mine.
func (p *Plan) agreeOnGather(s *builder, parts []Range, mine Range) Range {
	gather := Step{Action: OnHost, Collective: backends.Gather, DType: p.DType, From: spanOf(mine)}
	if p.isLeader() {
		_, gather.ToCounts = join(parts, p.neighbors, p.DType)
	}
	result := s.take(Staging, Span(parts).Size())
	p.agree(s, &payload{
		collect: gather,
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
	p.agreement = func(s *builder) {
		parts := p.parts(p.out(), p.OutCounts)
		result := p.agreeOnGather(s, parts, p.in())
		byHost, _ := join(parts, slices.Concat(p.placement.Hosts...), p.DType)
		s.copy(byHost, spanOf(result))
	}
}

// smallBroadcast is an all-gather to which only the root gives anything.
func (p *Plan) smallBroadcast() {
	p.agreement = func(s *builder) {
		parts := p.onlyFor(p.Root, p.in())
		if result := p.agreeOnGather(s, parts, parts[p.rank]); p.rank != p.Root {
			s.copy(spanOf(p.out()), spanOf(result))
		}
	}
}
