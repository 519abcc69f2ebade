package plan

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/topology"
	"lccl/backends/lccl/internal/tuning"
)

// A large collective goes a segment at a time, each in a stage. Each rank owns
// a slice of the segment, and has a proxy for it on every host:
//
//  1. Each host combines its ranks' slices, leaving each with that slice's proxy.
//  2. The proxies send them to the owner, which combines them in host order.
//  3. The owner sends the result back to its proxies.
//  4. Each host's ranks share what they hold as proxies.
//
// So every byte leaves and enters a host once in each of steps 2 and 3, which is
// the least there can be, and all of a host's ranks carry equal shares. An
// all-reduce takes all four steps; the other operations take some.
type segments struct {
	*Plan
	// These are the Planner's, unless the reduction treats every rank as a host.
	placement *topology.Placement
	home      int
	// proxied has, for each rank of this host, the owners whose proxy it is. Mine are this rank's.
	proxied [][]int
	mine    []int
	// ins and outs are each owner's whole share of the input and the output.
	ins, outs   []Range
	slice       int // bytes of each share in one segment
	acrossHosts backends.ReduceOp
}

func (p *Plan) segments() {
	placement := p.placement
	if p.needsAllRanks() {
		if p.apart == nil {
			p.apart = topology.Apart(placement.Size())
		}
		placement = p.apart
	}
	g := &segments{Plan: p, placement: placement, home: placement.Host[p.rank], acrossHosts: p.acrossHosts(placement)}
	g.proxied = make([][]int, len(placement.Hosts[g.home]))
	for owner := range placement.Size() {
		proxy := placement.Local[placement.Proxy(g.home, owner)]
		g.proxied[proxy] = append(g.proxied[proxy], owner)
	}
	g.mine = g.proxied[placement.Local[p.rank]]
	switch p.Kind {
	case backends.AllGather:
		g.outs = p.parts(p.out(), p.OutCounts)
		g.ins = g.outs
	case backends.ReduceScatter:
		g.ins, g.outs = p.parts(p.in(), p.InCounts), p.onlyFor(p.rank, p.out())
	default:
		counts := g.shares()
		g.ins, g.outs = p.parts(p.in(), counts), p.parts(p.out(), counts) // only a rank that has an output uses outs
	}
	longest := 0
	for _, share := range g.ins {
		longest = max(longest, share.Size)
	}
	g.slice = p.tuning.Slice(tuning.CeilDiv(placement.Size(), placement.Fewest))
	p.barrier()
	p.Stages, p.data = 1+tuning.CeilDiv(longest, g.slice), g.segment
}

// shares cuts the buffer evenly among the owners. Those are all ranks, except
// that a broadcast's source host has no need of any.
func (g *segments) shares() []int {
	owners, skipped := g.placement.Size(), -1
	if g.Kind == backends.Broadcast {
		skipped = g.placement.Host[g.Root]
		owners -= len(g.placement.Hosts[skipped])
	}
	counts, left := make([]int, g.placement.Size()), g.DType.Count(g.InSize)
	share := tuning.ShareOf(g.InSize, owners) / g.DType.Size()
	for r := range counts {
		if g.placement.Host[r] != skipped {
			counts[r] = min(share, left)
			left -= counts[r]
		}
	}
	return counts
}

func (g *segments) segment(s *Stage, index int) {
	offset := index * g.slice
	slicesOf := func(shares []Range) []Range {
		slices := make([]Range, len(shares))
		for r, share := range shares {
			slices[r] = share.window(offset, g.slice)
		}
		return slices
	}
	switch outs := slicesOf(g.outs); g.Kind {
	case backends.Broadcast:
		g.broadcast(s, outs)
	case backends.AllGather:
		own := g.in().window(offset, g.slice)
		g.sendToProxies(s, own, -1)
		g.recvFromOwners(s, outs)
		s.add(Step{Action: Push}) // the network works while this rank copies
		s.copy(spanOf(outs[g.rank]), spanOf(own))
		s.waitForAll()
		g.shareOnHost(s, outs)
	default:
		g.reduction(s, outs, slicesOf(g.ins))
	}
}

// byProxy returns the slices end to end, with those of each rank of this host as its part.
func (g *segments) byProxy(slices []Range) (all Span, counts []int) {
	var ordered []Range
	for _, owners := range g.proxied {
		part, _ := g.join(slices, owners)
		ordered, counts = append(ordered, part...), append(counts, g.DType.Count(part.Size()))
	}
	return spanOf(ordered...), counts
}

// sendToProxies sends part of this rank's slice to its proxy on every other host but skipped.
func (g *segments) sendToProxies(s *Stage, part Range, skipped int) {
	for i := 1; i < len(g.placement.Hosts); i++ {
		if host := (g.home + i) % len(g.placement.Hosts); host != skipped {
			s.send(g.placement.Proxy(host, g.rank), part)
		}
	}
}

// recvFromOwners receives the slices of the other hosts' owners whose proxy this rank is.
func (g *segments) recvFromOwners(s *Stage, slices []Range) {
	for _, owner := range g.mine {
		if owner != g.rank {
			s.recv(owner, slices[owner], 0)
		}
	}
}

// sendToOwners sends those owners their slices.
func (g *segments) sendToOwners(s *Stage, slices []Range) {
	for _, owner := range g.mine {
		if owner != g.rank {
			s.send(owner, slices[owner])
		}
	}
}

func (g *segments) shareOnHost(s *Stage, slices []Range) {
	if len(g.proxied) > 1 {
		step := Step{Action: OnHost, Collective: backends.AllGather, DType: g.DType}
		step.From, _ = g.join(slices, g.mine)
		step.To, step.ToCounts = g.byProxy(slices)
		s.add(step)
	}
}

func (g *segments) broadcast(s *Stage, slices []Range) {
	source := g.placement.Host[g.Root]
	if source == g.home {
		if all, _ := g.byProxy(slices); len(g.proxied) > 1 {
			s.add(Step{Action: OnHost, Collective: backends.Broadcast, DType: g.DType, From: all, To: all, Peer: g.placement.Local[g.Root]})
		}
		g.sendToOwners(s, slices)
		s.waitForAll()
		return
	}
	own := s.newTransfer()
	s.recv(g.placement.Proxy(source, g.rank), slices[g.rank], own)
	g.recvFromOwners(s, slices)
	s.wait(own)
	g.sendToProxies(s, slices[g.rank], source)
	s.waitForAll()
	g.shareOnHost(s, slices)
}

func (g *segments) reduction(s *Stage, outs, ins []Range) {
	// held is scratch memory for each slice that this rank is the proxy of.
	held, size := make([]Range, len(ins)), 0
	for _, owner := range g.mine {
		held[owner] = Range{Held, size, ins[owner].Size}
		size += ins[owner].Size
	}
	partials, allHeld := ins, s.scratch(Held, size)
	if all, counts := g.byProxy(ins); len(g.proxied) > 1 || g.Op == backends.PremulSum {
		s.add(Step{
			Action: OnHost, Collective: backends.ReduceScatter, DType: g.DType, Op: g.Op,
			From: all, FromCounts: counts, To: spanOf(allHeld),
		})
		partials = held
	}

	results, destination := outs, -1
	if g.Kind == backends.Reduce {
		if destination = g.placement.Host[g.Root]; g.rank != g.Root {
			results = held
		}
	}
	g.sendToOwners(s, partials)
	chunks := g.recvPartials(s, partials[g.rank], results[g.rank])
	// A result overwrites its partial only when that has been sent, as the owner needs it first.
	if g.Kind == backends.AllReduce || destination == g.home {
		g.recvFromOwners(s, results)
	}
	for _, reduce := range chunks {
		s.wait(reduce.Transfer)
		s.add(reduce)
		switch result := reduce.To[0]; {
		case g.Kind == backends.AllReduce:
			g.sendToProxies(s, result, -1)
		case g.Kind == backends.Reduce && destination != g.home:
			s.send(g.placement.Proxy(destination, g.rank), result)
		}
	}
	s.waitForAll()

	switch {
	case g.Kind == backends.AllReduce:
		g.shareOnHost(s, outs)
	case destination == g.home && len(g.proxied) > 1:
		gather := Step{Action: OnHost, Collective: backends.Gather, DType: g.DType, Peer: g.placement.Local[g.Root]}
		if gather.From, _ = g.join(results, g.mine); g.rank == g.Root {
			gather.To, gather.ToCounts = g.byProxy(outs)
		}
		s.add(gather)
	}
}

// recvPartials receives the other hosts' partials of this rank's slice, in chunks so that each can
// be combined as it comes. It returns the step that combines each with own, once its Transfer is done.
func (g *segments) recvPartials(s *Stage, own, result Range) (chunks []Step) {
	hosts := len(g.placement.Hosts)
	inbox := s.scratch(Inbox, hosts*own.Size)
	for offset := 0; offset < own.Size; offset += g.tuning.Fold {
		to := result.window(offset, g.tuning.Fold)
		reduce := Step{Action: Reduce, DType: g.DType, Op: g.acrossHosts, To: Span{to}, From: make(Span, hosts), Transfer: s.newTransfer()}
		for host := range hosts {
			if reduce.From[host] = inbox.window(host*own.Size+offset, to.Size); host != g.home {
				s.recv(g.placement.Proxy(host, g.rank), reduce.From[host], reduce.Transfer)
			}
		}
		reduce.Spare, reduce.From[g.home] = reduce.From[g.home], own.window(offset, to.Size)
		chunks = append(chunks, reduce)
	}
	return chunks
}
