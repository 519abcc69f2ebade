package lccl

import (
	"lccl/backends"
)

// A large collective over several hosts goes a segment at a time. Each rank owns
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
	*schedule
	placement *placement
	me, home  int
	// wards has, for each rank of this host, the owners whose proxy it is.
	wards [][]int
	// ins and outs are each owner's whole share of the input and the output.
	ins, outs []backends.Buffer
	slice     int // bytes of each share in one segment
	longest   int
}

func (s *schedule) planLarge() {
	op, p := s.op, s.comm.placement
	if needsAllRanks(op) {
		if s.alone == nil {
			s.alone = apart(p.size())
		}
		p = s.alone
	}
	g := &segments{schedule: s, placement: p, me: s.comm.rank, home: p.host[s.comm.rank]}
	g.wards = make([][]int, len(p.hosts[g.home]))
	for owner := range p.size() {
		proxy := p.local[p.proxy(g.home, owner)]
		g.wards[proxy] = append(g.wards[proxy], owner)
	}
	switch op.Kind {
	case backends.AllGather:
		g.outs = partsOf(op.Out, op.OutCounts, p.size())
		g.ins = g.outs
	case backends.ReduceScatter:
		g.ins = partsOf(op.In, op.InCounts, p.size())
		g.outs = onlyFor(g.me, op.Out, p.size())
	default:
		counts := g.shares()
		g.ins = partsOf(op.In, counts, p.size())
		if op.Out.DType() != 0 {
			g.outs = partsOf(op.Out, counts, p.size())
		}
	}
	for _, share := range g.ins {
		g.longest = max(g.longest, share.Size())
	}
	g.slice = s.comm.host.tuning.slice(ceilDiv(p.size(), p.fewest))
	s.then(func() error { return g.plan(0) })
}

// shares cuts the buffer evenly among the owners. Those are all ranks, except
// that a broadcast's source host has no need of any.
func (g *segments) shares() []int {
	p, op := g.placement, g.op
	owners, skipped := p.size(), -1
	if op.Kind == backends.Broadcast {
		skipped = p.host[op.Peer]
		owners -= len(p.hosts[skipped])
	}
	counts, left := make([]int, p.size()), op.In.Len()
	share := shareOf(op.In.Size(), owners) / op.DType.Size()
	for r := range counts {
		if p.host[r] != skipped {
			counts[r] = min(share, left)
			left -= counts[r]
		}
	}
	return counts
}

func (g *segments) slices(shares []backends.Buffer, offset int) []backends.Buffer {
	slices := make([]backends.Buffer, len(shares))
	for r, share := range shares {
		slices[r] = window(share, offset, g.slice)
	}
	return slices
}

func (g *segments) myWards() []int { return g.wards[g.placement.local[g.me]] }

// byProxy returns the slices end to end, with those of each rank of this host as its part.
func (g *segments) byProxy(slices []backends.Buffer) (all backends.Buffer, counts []int) {
	parts, locals := make([]backends.Buffer, len(g.wards)), make([]int, len(g.wards))
	for l, wards := range g.wards {
		parts[l], _ = joined(slices, wards)
		locals[l] = l
	}
	return joined(parts, locals)
}

// plan adds the stages of the segment at offset in each share, and of those after it.
func (g *segments) plan(offset int) error {
	ins, outs := g.slices(g.ins, offset), g.slices(g.outs, offset)
	switch op := g.op; op.Kind {
	case backends.Broadcast:
		g.planBroadcast(outs)
	case backends.AllGather:
		mine := window(op.In, offset, g.slice)
		g.do(func() {
			g.spread(mine, -1)
			g.expect(outs)
			g.wire.pump() // the network works while this rank copies
			copyBuffer(outs[g.me], mine)
		})
		g.flush()
		g.shareOnHost(outs)
	default:
		if err := g.planReduction(outs, ins); err != nil {
			return err
		}
	}
	if next := offset + g.slice; next < g.longest {
		g.then(func() error { return g.plan(next) })
	}
	return nil
}

// spread sends part of this rank's slice to its proxy on every other host but skipped.
func (g *segments) spread(b backends.Buffer, skipped int) {
	p := g.placement
	for i := 1; i < len(p.hosts); i++ {
		if host := (g.home + i) % len(p.hosts); host != skipped {
			g.wire.send(p.proxy(host, g.me), nil, b)
		}
	}
}

// expect receives the slices of the other hosts' owners for which this rank is the proxy.
func (g *segments) expect(slices []backends.Buffer) {
	for _, owner := range g.myWards() {
		if owner != g.me {
			g.wire.receive(owner, slices[owner], nil)
		}
	}
}

// offer sends those owners their slices.
func (g *segments) offer(slices []backends.Buffer) {
	for _, owner := range g.myWards() {
		if owner != g.me {
			g.wire.send(owner, nil, slices[owner])
		}
	}
}

func (g *segments) shareOnHost(slices []backends.Buffer) {
	if len(g.wards) > 1 {
		op := backends.Op{Kind: backends.AllGather}
		op.In, _ = joined(slices, g.myWards())
		op.Out, op.OutCounts = g.byProxy(slices)
		g.onHost(op)
	}
}

func (g *segments) planBroadcast(slices []backends.Buffer) {
	p, root := g.placement, g.op.Peer
	if p.host[root] == g.home {
		if all, _ := g.byProxy(slices); len(g.wards) > 1 {
			g.onHost(backends.Op{Kind: backends.Broadcast, In: all, Out: all, Peer: p.local[root]})
		}
		g.do(func() { g.offer(slices) })
		g.flush()
		return
	}
	var awaited int
	g.do(func() {
		g.wire.receive(p.proxy(p.host[root], g.me), slices[g.me], &awaited)
		g.expect(slices)
	})
	g.await(&awaited)
	g.do(func() { g.spread(slices[g.me], p.host[root]) })
	g.flush()
	g.shareOnHost(slices)
}

func (g *segments) planReduction(outs, ins []backends.Buffer) error {
	op, p := g.op, g.placement
	// held is scratch memory for each slice that this rank is the proxy of.
	mine, counts := joined(ins, g.myWards())
	scratch, err := g.borrowLarge(0, mine.Size(), op.DType)
	if err != nil {
		return err
	}
	inbox, err := g.borrowLarge(1, len(p.hosts)*ins[g.me].Size(), op.DType)
	if err != nil {
		return err
	}
	held := make([]backends.Buffer, len(ins))
	for i, part := range partsOf(scratch, counts, len(counts)) {
		held[g.myWards()[i]] = part
	}
	partials := held
	switch all, counts := g.byProxy(ins); {
	case len(g.wards) > 1 || op.Reduce == backends.PremulSum:
		g.onHost(backends.Op{
			Kind: backends.ReduceScatter, In: all, InCounts: counts, Out: scratch, Reduce: op.Reduce, Factor: op.Factor,
		})
	default:
		partials = ins
	}

	results, destination := outs, -1
	if op.Kind == backends.Reduce {
		if destination = p.host[op.Peer]; g.me != op.Peer {
			results = held
		}
	}
	g.do(func() {
		g.offer(partials)
		g.planFold(results[g.me], partials[g.me], bytesOf(inbox), func(result backends.Buffer) {
			switch {
			case op.Kind == backends.AllReduce:
				g.spread(result, -1)
			case op.Kind == backends.Reduce && destination != g.home:
				g.wire.send(p.proxy(destination, g.me), nil, result)
			}
		})
		// A result overwrites its partial only when that has been sent, as the owner needs it first.
		if op.Kind == backends.AllReduce || destination == g.home {
			g.expect(results)
		}
	})
	g.flush()
	switch {
	case op.Kind == backends.AllReduce:
		g.shareOnHost(outs)
	case destination == g.home && len(g.wards) > 1:
		gather := backends.Op{Kind: backends.Gather, Peer: p.local[op.Peer]}
		if gather.In, _ = joined(results, g.myWards()); g.me == op.Peer {
			gather.Out, gather.OutCounts = g.byProxy(outs)
		}
		g.onHost(gather)
	}
	return nil
}

// planFold receives the other hosts' partials of this rank's slice into inbox, and combines
// them with its own, a chunk at a time as they come. Each chunk of the result is passed to done.
func (g *segments) planFold(result, own backends.Buffer, inbox []byte, done func(backends.Buffer)) {
	p, size, chunk := g.placement, own.Size(), g.comm.host.tuning.fold
	var m mover
	m.kernel, m.factors = acrossHosts(g.op, p)
	for offset := 0; offset < size; offset += chunk {
		n, awaited := min(chunk, size-offset), new(int)
		sources := make([][]byte, len(p.hosts))
		for host := range sources {
			if sources[host] = inbox[host*size+offset:][:n]; host != g.home {
				g.wire.receive(p.proxy(host, g.me), backends.Slice(sources[host]), awaited)
			}
		}
		g.await(awaited)
		g.do(func() {
			scratch := sources[g.home]
			sources[g.home], m.sources = m.view(own, offset, scratch), sources
			m.reduceInto(result, offset, scratch, nil)
			done(result.Section(offset, n))
		})
	}
}
