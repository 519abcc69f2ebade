package intrahost

import (
	"unsafe"

	"lccl/backends/lccl/internal/cache"
	"lccl/backends/lccl/internal/fingerprint"
	"lccl/backends/lccl/internal/kernels"
	"lccl/backends/lccl/internal/shm"
	"lccl/internal/fastpath"
)

// The fast path is a collective of one round, without the state machine. It publishes what the
// kind's algorithm would in its first turn, so a rank that takes it can meet one that does not.

// Limit implements [fastpath.Path]. Every algorithm takes such a part as one chunk.
func (s *Lockstep) Limit() int {
	t := s.tuning
	return min(t.MinChunk, t.MinBroadcast, t.BroadcastChunk, s.cell, t.KeepSlots-1, t.Direct-1)
}

// A layout says where the parts of a call go in one of the bus's rounds. It is kept, as the next call there is probably the same.
type layout struct {
	call  fastpath.Call
	terms fingerprint.Fingerprint
	posts []post
	// sources has the part that each other rank publishes for this one, or nil.
	sources [][]byte
	// own is where in In the part is that this rank has for itself, or -1.
	own int
	// Without a kernel, the part from rank r goes to r*stride in Out.
	kernel kernels.Kernel
	stride int
	// takes is set if the sources are long, and no other rank reads them; see [cache.Take].
	takes bool
	// These are as in planExchange. The table is empty unless the kind is pairwise.
	notes [2]uint64
	table []int64
	// The next call will probably write the same: so much of the header's body, and these bytes of the slot.
	inBody, slotFrom, slotTo int
	// A pair of ranks fetches these ahead, so that the flag crosses while the clock is read, and the part does not wait for it.
	peersFlag, peersPart []byte
}

// A post is a part of In, and the shared memory that it goes to.
type post struct {
	to     []byte
	offset int
}

// gives reports whether one rank has a part for another in call.
func gives(call fastpath.Call, from, to int) bool {
	switch traits := call.Kind.Traits(); {
	case !traits.HasPeer:
		return traits.In.Present
	case traits.Out.RootOnly:
		return to == call.Peer
	}
	return from == call.Peer
}

// layOut makes k call's layout in the Draft round, unless call needs more rounds, or memory that cannot be had.
func (s *Lockstep) layOut(k *layout, call fastpath.Call) bool {
	traits, part, bus := call.Kind.Traits(), call.Part, s.bus
	if s.n < s.size || traits.Reducing && !traits.In.Parts && !s.takesOneStep(part) {
		return false
	}
	// A rank publishes a cell for each receiver, or else one part for all. The strides say which, and how In is cut.
	var cellStride, inStride int
	if traits.In.Parts {
		inStride = part
	}
	if traits.In.Parts || traits.Pairwise {
		cellStride = part
	}
	size := part + cellStride*(s.n-1)
	if s.inHeaders = size <= shm.BodySize; !s.inHeaders && bus.ReserveSlots(size) != nil {
		return false
	}

	*k = layout{call: call, posts: k.posts[:0], sources: k.sources[:0], table: k.table[:0], own: -1}
	k.takes = s.takesPart(part) && (s.n == 2 || cellStride > 0)
	k.terms.Call = fingerprint.CallOf(call.Kind, call.DType, call.Reduce, call.Peer)
	if traits.Pairwise {
		s.layOutNotes(k)
	} else {
		k.terms.Count = uint64(call.DType.Count(part))
	}
	if traits.Reducing {
		k.kernel = kernels.For(call.DType, call.Reduce)
	} else if traits.Out.Parts {
		k.stride = part
	}
	from, to := size, 0 // what the posts cover
	for r := range s.n {
		var source []byte
		if r != s.me && gives(call, r, s.me) {
			source = s.area(bus.Draft, r)[s.cellIndex(r, s.me)*cellStride:][:part]
		}
		k.sources = append(k.sources, source)
		switch at := s.cellIndex(s.me, r) * cellStride; {
		case !gives(call, s.me, r):
		case r == s.me:
			k.own = r * inStride
		case cellStride > 0 || len(k.posts) == 0:
			k.posts = append(k.posts, post{s.area(bus.Draft, s.me)[at:][:part], r * inStride})
			from, to = min(from, at), max(to, at+part)
		}
	}
	if s.n == 2 && part < s.tuning.Taken {
		header := bus.Draft.Headers[1-s.me]
		if k.peersFlag, k.peersPart = header.Memory(0), k.sources[1-s.me]; s.inHeaders && k.peersPart != nil {
			k.peersPart = header.Memory(size)
		}
	}
	if s.inHeaders {
		k.inBody = to
	} else if !k.takes || s.n > 2 || traits.HasPeer { // or else this rank has those lines, having taken them
		k.slotFrom, k.slotTo = min(from, to), to
	}
	return true
}

func (s *Lockstep) layOutNotes(k *layout) {
	k.table = append(k.table, make([]int64, 2*s.n)...)
	for r := range s.n {
		var sent, expected int
		if gives(k.call, s.me, r) {
			sent, k.notes[noteLongest] = k.call.Part, uint64(k.call.Part)
		}
		if gives(k.call, r, s.me) {
			expected = k.call.Part
		}
		k.table[r], k.table[s.n+r] = int64(sent), int64(expected)
		k.notes[noteBalance] += fingerprint.BalanceOf(s.me, r, sent, expected)
	}
}

// Publish implements [fastpath.Path].
func (s *Lockstep) Publish(seq uint64, call fastpath.Call, in []byte) bool {
	draft := s.bus.Draft
	k := &s.layouts[draft.Index]
	if !s.health.IsWell() || k.call != call && !s.layOut(k, call) {
		return false
	}
	for _, p := range k.posts {
		copy(p.to, in[p.offset:])
	}
	if len(k.table) > 0 {
		copy(draft.Tables[s.me], k.table)
		draft.Headers[s.me].Notes = k.notes
	}
	s.bus.Open(shm.Fingerprint{Seq: uint32(seq), Call: k.terms.Call, Count: k.terms.Count})
	cache.Fetch(k.peersFlag)
	// The next operation's stores need not then wait for other cores.
	if cache.Claim(s.bus.Draft.Headers[s.me].Memory(k.inBody)); k.slotTo > 0 {
		cache.Claim(s.bus.Draft.Slots[s.me][k.slotFrom:k.slotTo])
	}
	s.published = true
	return true
}

// Finish implements [fastpath.Path].
func (s *Lockstep) Finish(out, in []byte) bool {
	bus := s.bus
	k := &s.layouts[bus.Latest.Index]
	cache.Fetch(k.peersPart)
	if !bus.SpinUntilAlike() || len(k.table) > 0 && !s.partsAreEven(k) {
		return false
	}
	// All else of In has been published, so any overlap is harmless once this rank's own part has been moved.
	var own []byte
	if k.own >= 0 {
		own = in[k.own:][:k.call.Part]
	}
	switch {
	case len(out) == 0:
	case k.kernel != nil:
		if isAskew(out, own) {
			own = out[:copy(out, own)]
		}
		k.sources[s.me] = own
		var taken []byte
		if k.takes && s.n > 1 {
			taken = k.sources[(s.me+1)%s.n]
		}
		k.kernel(out, taken, k.sources, nil)
		k.sources[s.me] = nil
	case k.takes && s.n == 2 && k.stride > 0 && own != nil && isApart(out, own):
		peer, part := 1-s.me, len(own)
		cache.SwapAndCopy(out[peer*part:][:part], k.sources[peer], k.sources[peer], out[s.me*part:][:part], own)
	default:
		if to := out[s.me*k.stride:]; own != nil && &to[0] != &own[0] { // a root's broadcast may be of read-only memory
			copy(to, own)
		}
		for r, source := range k.sources {
			if to := out[r*k.stride:][:len(source)]; k.takes {
				cache.Take(to, source, false)
			} else {
				copy(to, source)
			}
		}
	}
	s.agreed, s.published = fingerprint.Fingerprint(bus.Terms), false
	return true
}

// partsAreEven reports whether all pairs agree on an exchange, and the other ranks' cells are where k expects them.
// This rank's parts may all be of one size although theirs are not.
func (s *Lockstep) partsAreEven(k *layout) bool {
	balance := k.notes[noteBalance]
	for r, header := range s.bus.Latest.Headers {
		if r == s.me {
			continue
		}
		// A longer part, even between two others, may need more rounds. A rank that gives this one a part has none shorter as its longest.
		if header.Notes[noteLongest] > uint64(k.call.Part) {
			return false
		}
		balance += header.Notes[noteBalance]
	}
	return balance == 0
}

// distance returns how far a starts after b.
func distance(a, b []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(a))) - uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

func isApart(a, b []byte) bool { return distance(a, b) >= len(b) || distance(b, a) >= len(a) }

// isAskew reports whether two slices of one length overlap without being the same.
func isAskew(a, b []byte) bool { return distance(a, b) != 0 && !isApart(a, b) }
