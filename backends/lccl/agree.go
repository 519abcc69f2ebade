package lccl

import (
	"encoding/binary"
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/kernels"
)

// Every collective over several hosts starts with the same steps, whatever it is,
// so that ranks which disagree about it still meet and find out: a collective on
// each host, an all-gather among the hosts' leaders in log2(hosts) steps, and a
// broadcast on each host. A small operation's data rides along, and that is all it takes.

// A cargo is what rides along with the agreement.
type cargo struct {
	// load leaves this host's block with its leader. Its Out is filled in.
	load backends.Op
	// size returns the bytes in a host's block.
	size func(host int) int
	// unload runs on the leaders, with every host's block.
	unload func(blocks [][]byte)
}

// agree plans the agreement. The leaders then broadcast result, which unload has filled.
func (s *schedule) agree(c *cargo, result *backends.Buffer, finish func() error) {
	p, host := s.comm.placement, s.comm.host
	hosts, home := len(p.hosts), p.host[s.comm.rank]
	first, last := backends.Op{Kind: backends.Barrier}, backends.Op{Kind: backends.Barrier}
	// Blocks are kept in the order in which they arrive: this host's, then the next's, and so on round.
	offsets := make([]int, hosts+1)
	var blocks []byte
	if c != nil {
		for i := range hosts {
			offsets[i+1] = offsets[i] + c.size((home+i)%hosts)
		}
		all := s.borrow(0, offsets[hosts], result.DType())
		first, blocks = c.load, bytesOf(all)
		if host.me == 0 {
			first.Out = all.Section(0, offsets[1])
		}
		last = backends.Op{Kind: backends.Broadcast, In: *result, Out: *result}
	}

	s.onHost(first)
	if host.me == 0 {
		for have := 1; have < hosts; have *= 2 {
			more := min(have, hosts-have)
			s.swap(p.hosts[(home+hosts-have)%hosts][0], blocks[:offsets[more]],
				p.hosts[(home+have)%hosts][0], blocks[offsets[have]:offsets[have+more]])
		}
		if c != nil {
			s.do(func() {
				byHost := make([][]byte, hosts)
				for i := range hosts {
					byHost[(home+i)%hosts] = blocks[offsets[i]:offsets[i+1]]
				}
				c.unload(byHost)
			})
		}
	}
	if host.n > 1 {
		s.onHost(last)
	}
	s.do(func() { s.agreed = true })
	if finish != nil {
		s.then(finish)
	}
}

const fingerprintSize = 4 + 3*8

func (f fingerprint) encode() []byte {
	encoded := binary.LittleEndian.AppendUint32(make([]byte, 0, fingerprintSize), f.seq)
	for _, word := range [...]uint64{f.call, f.count, f.shape} {
		encoded = binary.LittleEndian.AppendUint64(encoded, word)
	}
	return encoded
}

func decodeFingerprint(encoded *[fingerprintSize]byte) fingerprint {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(encoded[4+8*i:]) }
	return fingerprint{binary.LittleEndian.Uint32(encoded[:]), word(0), word(1), word(2)}
}

// swap plans one step among the leaders. The size of what comes in follows from
// the fingerprint, so nothing after that is read unless it matches.
func (s *schedule) swap(to int, out []byte, from int, in []byte) {
	var step struct {
		header  [fingerprintSize]byte
		awaited int
	}
	s.do(func() {
		s.wire.send(to, s.terms.encode(), backends.Slice(out))
		s.wire.receive(from, backends.Slice(step.header[:]), &step.awaited)
	})
	s.await(&step.awaited)
	s.then(func() error {
		if theirs := decodeFingerprint(&step.header); theirs != s.terms {
			return s.disagreementWith(from, theirs)
		}
		s.wire.receive(from, backends.Slice(in), nil)
		return nil
	})
	s.flush()
}

// disagreementWith has each side vouch for its host's ranks, which have agreed among themselves.
func (s *schedule) disagreementWith(leader int, theirs fingerprint) error {
	var claims []claim
	for _, r := range s.comm.host.names {
		claims = append(claims, claim{rank: r, fingerprint: s.terms})
	}
	for _, r := range s.comm.placement.neighbors(leader) {
		claims = append(claims, claim{rank: r, fingerprint: theirs})
	}
	return disagreement(claims, s.op.Seq, s.comm.Size())
}

// planSmall plans the whole operation as an agreement with cargo, if it is small enough.
func (s *schedule) planSmall() bool {
	op, p := s.op, s.comm.placement
	limit := s.comm.host.tuning.cargo
	switch size := op.In.Size(); {
	case op.Kind == backends.AllGather && op.Out.Size() <= limit:
		s.planSmallAllGather()
	case op.Kind == backends.Broadcast && size <= limit:
		s.planSmallBroadcast()
	case op.Reduce != 0 && size <= limit/(len(p.hosts)-1) && !needsAllRanks(op):
		result := s.agreeOnReduction(*op)
		s.do(func() {
			if op.Kind == backends.ReduceScatter {
				result = partsOf(result, op.InCounts, p.size())[s.comm.rank]
			}
			op.Out.Store(bytesOf(result)[:op.Out.Size()], 0)
		})
	default:
		return false
	}
	return true
}

// agreeOnReduction plans an all-reduce of op's input, and returns where the result will be.
func (s *schedule) agreeOnReduction(op backends.Op) backends.Buffer {
	result := s.borrow(1, op.In.Size(), op.DType)
	s.agree(&cargo{
		load: backends.Op{Kind: backends.Reduce, In: op.In, Reduce: op.Reduce, Factor: op.Factor},
		size: func(int) int { return result.Size() },
		unload: func(blocks [][]byte) {
			kernel, weights := acrossHosts(&op, s.comm.placement)
			kernel(bytesOf(result), nil, blocks, weights)
		},
	}, &result, nil)
	return result
}

// acrossHosts returns the kernel that combines the hosts' own results of op, in host order.
func acrossHosts(op *backends.Op, p *placement) (kernels.Kernel, []float64) {
	switch {
	case op.Reduce == backends.PremulSum:
		return kernels.For(op.DType, backends.Sum), nil
	case op.Reduce == backends.Avg && p.fewest*len(p.hosts) != p.size():
		weights := make([]float64, len(p.hosts))
		for h, ranks := range p.hosts {
			weights[h] = float64(len(ranks)) / float64(p.size())
		}
		return kernels.For(op.DType, backends.PremulSum), weights
	}
	return kernels.For(op.DType, op.Reduce), nil
}

// needsAllRanks reports whether op is an integer mean, which is exact only if taken in one go.
func needsAllRanks(op *backends.Op) bool {
	return op.Reduce == backends.Avg && !op.DType.Supports(backends.PremulSum)
}

func (s *schedule) planSmallAllGather() {
	op, p := s.op, s.comm.placement
	parts := partsOf(op.Out, op.OutCounts, p.size())
	_, counts := joined(parts, s.comm.host.names)
	result := s.borrow(1, op.Out.Size(), op.DType)
	s.agree(&cargo{
		load: backends.Op{Kind: backends.Gather, In: op.In, OutCounts: s.ifLeader(counts)},
		size: func(host int) (size int) {
			for _, r := range p.hosts[host] {
				size += parts[r].Size()
			}
			return size
		},
		unload: concatenateInto(result),
	}, &result, func() error {
		out, _ := joined(parts, slices.Concat(p.hosts...))
		out.Store(bytesOf(result), 0)
		return nil
	})
}

func (s *schedule) ifLeader(counts []int) []int {
	if s.comm.host.me != 0 {
		return nil
	}
	return counts
}

func concatenateInto(result backends.Buffer) func([][]byte) {
	return func(blocks [][]byte) {
		rest := bytesOf(result)
		for _, block := range blocks {
			rest = rest[copy(rest, block):]
		}
	}
}

// planSmallBroadcast plans an all-gather to which only the root gives anything.
func (s *schedule) planSmallBroadcast() {
	op, p := s.op, s.comm.placement
	load := backends.Op{Kind: backends.Gather, In: op.In.Section(0, 0)}
	counts := make([]int, s.comm.host.n)
	if p.host[op.Peer] == p.host[s.comm.rank] {
		counts[p.local[op.Peer]] = op.In.Len()
	}
	if load.OutCounts = s.ifLeader(counts); op.Peer == s.comm.rank {
		load.In = op.In
	}
	result := s.borrow(1, op.In.Size(), op.DType)
	s.agree(&cargo{
		load: load,
		size: func(host int) int {
			if host != p.host[op.Peer] {
				return 0
			}
			return result.Size()
		},
		unload: concatenateInto(result),
	}, &result, func() error {
		if op.Peer != s.comm.rank {
			op.Out.Store(bytesOf(result), 0)
		}
		return nil
	})
}

// planExchange plans a gather, scatter or all-to-all. The ranks agree that
// their balances, as on one host, add up to nothing; then each part goes straight to its rank.
func (s *schedule) planExchange() {
	op, me, n := s.op, s.comm.rank, s.comm.Size()
	ins, outs := partsOf(op.In, op.InCounts, n), partsOf(op.Out, op.OutCounts, n)
	switch op.Kind {
	case backends.Gather:
		ins = onlyFor(op.Peer, op.In, n)
	case backends.Scatter:
		outs = onlyFor(op.Peer, op.Out, n)
	default:
	}
	balance := []uint64{0}
	for r := range n {
		balance[0] += balanceOf(me, r, ins[r].Size(), outs[r].Size())
	}
	total := s.agreeOnReduction(backends.Op{DType: backends.Uint64, Reduce: backends.Sum, In: backends.Slice(balance)})
	s.do(func() {
		if binary.NativeEndian.Uint64(bytesOf(total)) != 0 {
			s.planBlame(ins, outs)
		} else {
			s.planDelivery(outs, ins, op.In.Size() > 0 && op.In.Equal(op.Out))
		}
	})
}

func onlyFor(rank int, b backends.Buffer, n int) []backends.Buffer {
	parts := slices.Repeat([]backends.Buffer{b.Section(0, 0)}, n)
	parts[rank] = b
	return parts
}

// planDelivery moves each of ins to its rank, and fills outs.
func (s *schedule) planDelivery(outs, ins []backends.Buffer, inPlace bool) {
	p, me := s.comm.placement, s.comm.rank
	local := backends.Op{Kind: backends.AllToAll}
	local.In, local.InCounts = joined(ins, s.comm.host.names)
	local.Out, local.OutCounts = joined(outs, s.comm.host.names)
	if s.comm.host.n > 1 {
		s.onHost(local)
	} else {
		s.do(func() { copyBuffer(local.Out, local.In) })
	}

	// In place, a piece is set aside before its replacement comes. The peers' streams do not show it.
	longest, piece := 0, 0
	for r := range ins {
		longest = max(longest, ins[r].Size(), outs[r].Size())
	}
	if piece = longest; inPlace {
		piece = max(floorPowerOfTwo(s.comm.host.tuning.segment/len(ins)), largestElement)
	}
	asideSize := 0
	if inPlace {
		asideSize = piece * len(ins)
	}
	var from func(offset int) error
	from = func(offset int) error {
		aside, err := s.borrowLarge(0, asideSize, s.op.DType)
		if err != nil {
			return err
		}
		for i := range ins {
			r := (me + i) % len(ins)
			if p.host[r] == p.host[me] {
				continue
			}
			in := window(ins[r], offset, piece)
			if inPlace {
				copyBuffer(aside.Section(r*piece, in.Size()), in)
				in = aside.Section(r*piece, in.Size())
			}
			s.wire.send(r, nil, in)
			s.wire.receive(r, window(outs[r], offset, piece), nil)
		}
		if s.flush(); offset+piece < longest {
			s.then(func() error { return from(offset + piece) })
		}
		return nil
	}
	s.then(func() error { return from(0) })
}

// window returns as much of bytes [offset, offset+size) as b has.
func window(b backends.Buffer, offset, size int) backends.Buffer {
	offset = min(offset, b.Size())
	return b.Section(offset, min(size, b.Size()-offset))
}

// planBlame finds the pair of ranks that disagree: each tells each what it would have sent.
func (s *schedule) planBlame(ins, outs []backends.Buffer) {
	n := len(ins)
	mine, theirs := make([]int64, n), make([]int64, n)
	for r, in := range ins {
		mine[r] = int64(in.Len())
	}
	s.planDelivery(partsOf(backends.Slice(theirs), nil, n), partsOf(backends.Slice(mine), nil, n), false)
	s.then(func() error {
		for r, out := range outs {
			if expected := int64(out.Len()); theirs[r] != expected {
				return pairDisagreement(r, s.comm.rank, theirs[r], expected, s.op.DType)
			}
		}
		s.agree(nil, nil, nil) // which the rank that has found it never joins: its report ends the wait
		s.then(func() error { return errUnequalParts })
		return nil
	})
}
