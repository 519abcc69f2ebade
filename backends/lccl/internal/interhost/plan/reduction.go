package plan

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/quantize"
)

// reduction adds one segment of an all-reduce, a reduce or a reduce-scatter.
func (g *segments) reduction(s *builder, outs, ins []Range) {
	partials, results := ins, outs
	if !g.isAlone() || g.Op == backends.PremulSum {
		step := Step{Action: OnHost, Collective: backends.ReduceScatter, DType: g.DType, Op: g.Op}
		step.From, step.FromCounts = g.byProxy(ins)
		partials, step.To = g.stage(s, ins)
		s.add(step)
	}
	// Results that stay in scratch memory can be sent on before this rank has heard that all agree.
	switch {
	case !g.isAlone() && g.Kind != backends.ReduceScatter:
		results = partials
	case g.Kind == backends.Reduce && g.rank != g.Root:
		results, _ = g.stage(s, ins)
	}
	if g.Compression != 0 {
		g.compressed(s, results, partials, ins)
	} else {
		g.exact(s, results, partials)
	}

	switch {
	case g.Kind == backends.AllReduce:
		g.shareOnHost(s, outs, results)
	case g.Kind == backends.Reduce && g.placement.Host[g.Root] == g.home && !g.isAlone():
		gather := Step{Action: OnHost, Collective: backends.Gather, DType: g.DType, Peer: g.placement.Local[g.Root]}
		if gather.From, _ = join(results, g.mine, g.DType); g.rank == g.Root {
			gather.To, gather.ToCounts = g.byProxy(outs)
		}
		s.add(gather)
	}
}

// firstStep sends the partials to those who combine them. For each owner whose slice this rank
// combines, it returns where every host's partial is. The sends have ended too, so partials may be overwritten.
func (g *segments) firstStep(s *builder, partials []Range) (owners []int, sources []Span) {
	if owners = []int{g.rank}; g.oneStep && g.Kind == backends.AllReduce {
		owners = slices.Clone(g.mine)
		for _, owner := range owners {
			g.sendToProxies(s, owner, partials[owner], -1, g.firstTag(), First)
		}
	} else {
		g.sendToOwners(s, partials)
	}
	owners = slices.DeleteFunc(owners, func(owner int) bool { return partials[owner].Size == 0 })

	s.enter(Receive)
	for _, owner := range owners {
		byHost := make(Span, len(g.placement.Hosts))
		for host := range byHost {
			if byHost[host] = partials[owner]; host != g.home {
				byHost[host] = s.take(Inbox, partials[owner].Size)
				s.recv(g.placement.Proxy(host, owner), g.firstTag(), byHost[host], First)
			}
		}
		sources = append(sources, byHost)
	}
	s.enter(Combine)
	s.wait(First)
	return owners, sources
}

// secondStep takes the owners' results to their proxies on the hosts that need them, and goes on to the phase Deliver.
func (g *segments) secondStep(s *builder, results []Range) {
	switch destination := g.placement.Host[g.Root]; {
	case g.oneStep:
	case g.Kind == backends.AllReduce:
		g.sendToProxies(s, g.rank, results[g.rank], -1, secondStepTag, Second)
		g.recvFromOwners(s, results, secondStepTag, Second)
	case destination == g.home:
		g.recvFromOwners(s, results, secondStepTag, Second)
	default:
		s.send(g.placement.Proxy(destination, g.rank), secondStepTag, results[g.rank], Second)
	}
	s.enter(Deliver)
	s.wait(Second)
}

func (g *segments) exact(s *builder, results, partials []Range) {
	owners, sources := g.firstStep(s, partials)
	if results[g.rank].Area == Out {
		s.add(Step{Action: AwaitAgreement})
	}
	for i, owner := range owners {
		reduce := g.acrossHosts(g.placement)
		reduce.From, reduce.To = sources[i], Span{results[owner]}
		s.add(reduce)
	}
	g.secondStep(s, results)
}

// compressed is exact for an all-reduce whose slices cross hosts encoded. Every host uses what
// it has encoded, not what it had before, so that all get the same bits. Ins say where the slices are.
func (g *segments) compressed(s *builder, results, partials, ins []Range) {
	sizes := make([]Range, len(ins))
	for _, owner := range g.mine {
		sizes[owner].Size = quantize.Size(g.DType.Count(ins[owner].Size))
	}
	encoded, _ := g.stage(s, sizes)
	mine := slices.DeleteFunc(slices.Clone(g.mine), func(owner int) bool { return ins[owner].Size == 0 })
	coding := func(action Action, owner int) Step {
		return Step{Action: action, DType: g.DType, From: Span{partials[owner]}, To: Span{encoded[owner]}, Residual: g.residualOf(ins[owner])}
	}
	for _, owner := range mine {
		s.add(coding(Quantize, owner))
	}
	owners, sources := g.firstStep(s, encoded)
	if g.Feedback || g.oneStep && results[g.rank].Area == Out {
		s.add(Step{Action: AwaitAgreement})
	}
	for _, owner := range mine {
		if g.Feedback {
			s.add(coding(Remember, owner))
		}
	}

	if g.oneStep {
		for i, owner := range owners {
			s.add(Step{Action: Dequantize, DType: g.DType, From: sources[i], To: Span{results[owner]}, Weights: g.meanWeights(g.placement.Size())})
		}
		g.secondStep(s, encoded)
		return
	}
	// What is lost here joins the residual of the owner's own partial, so it must be on that scale: in a
	// mean, the owner's host has the weight 1 here, and its true weight only at the end.
	for i, owner := range owners {
		sum := Span{s.take(Inbox, g.DType.Count(ins[owner].Size)*backends.Float32.Size())}
		s.add(Step{Action: Dequantize, DType: backends.Float32, From: sources[i], To: sum, Weights: g.meanWeights(len(g.placement.Hosts[g.home]))})
		s.add(Step{Action: Quantize, DType: backends.Float32, From: sum, To: Span{encoded[owner]}})
		if g.Feedback {
			s.add(Step{Action: Remember, DType: backends.Float32, From: sum, To: Span{encoded[owner]}, Residual: g.residualOf(ins[owner])})
		}
	}
	g.secondStep(s, encoded)
	for _, owner := range mine {
		step := Step{Action: Dequantize, DType: g.DType, From: Span{encoded[owner]}, To: Span{results[owner]}}
		if g.Op == backends.Avg {
			step.Weights = []float64{g.meanWeights(g.placement.Size())[g.placement.Host[owner]]}
		}
		s.add(step)
	}
}

// meanWeights returns the weights of the hosts' own means, in which that many ranks weigh 1, or nil in a sum.
func (g *segments) meanWeights(ranks int) []float64 {
	if g.Op != backends.Avg {
		return nil
	}
	return hostWeights(g.placement, ranks)
}

// residualOf returns the part of the residual that belongs to a part of the input, if there is one.
func (g *segments) residualOf(in Range) Range {
	if !g.Feedback {
		return Range{}
	}
	width := backends.Float32.Size()
	return Range{Residual, g.DType.Count(in.Offset) * width, g.DType.Count(in.Size) * width}
}
