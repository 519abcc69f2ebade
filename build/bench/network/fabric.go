package main

import (
	"container/heap"
	"maps"
	"time"
)

// A shape is what a network is like. Rates are in Mbit/s.
type shape struct {
	// rate is that of each host's link, in each direction.
	rate float64
	// flowRate limits each direction of a connection, as clouds do. 0 means no limit.
	flowRate  float64
	roundTrip time.Duration
}

// maxBacklog is how long a packet may have to wait at one stage before it is dropped. TCP's windows
// keep queues shorter than this, so it sees no loss; the limit is for the memory's sake.
const maxBacklog = 2 * time.Second

// A stage is a queue on a packet's way, in the order in which it meets them.
type stage int

const (
	flowLimit stage = iota
	uplink
	downlink
	delivery
)

type packet struct {
	header
	data     []byte
	from, to int // hosts
	// It comes to stage at the time at. Packets that come at the same time keep the order of their numbers.
	stage  stage
	at     time.Duration
	number uint64
}

// A fabric decides when packets arrive. Times are counted from any fixed start.
//
// A packet leaves a queue as soon as its first bit may, and keeps it busy for its length. Only at the
// last does it wait for its last bit. So on an idle network it takes half a round trip, and its length once.
type fabric struct {
	shape
	// These say until when each queue is busy.
	flows              map[flow]time.Duration
	uplinks, downlinks []time.Duration

	inFlight byTime
	accepted uint64
}

func newFabric(s shape, hosts int) *fabric {
	return &fabric{
		shape: s, flows: map[flow]time.Duration{},
		uplinks: make([]time.Duration, hosts), downlinks: make([]time.Duration, hosts),
	}
}

// accept takes a packet that its host has sent at the time now.
func (f *fabric) accept(p *packet, now time.Duration) {
	f.accepted++
	p.number, p.at = f.accepted, now
	switch {
	case p.bareACK:
		// A real host keeps its own queue short, so that acknowledgements hardly wait behind its data.
		// A TUN device gives TCP no such back-pressure, so here they pass the queues instead.
		p.stage, p.at = delivery, now+f.roundTrip/2
	case f.flowRate == 0:
		p.stage = uplink
	default:
		p.stage = flowLimit
	}
	heap.Push(&f.inFlight, p)

	const sweepEvery = 1 << 16
	if f.accepted%sweepEvery == 0 {
		maps.DeleteFunc(f.flows, func(_ flow, busy time.Duration) bool { return busy < f.inFlight[0].at })
	}
}

// next returns when arrival may next have a packet, or false if none is on its way.
func (f *fabric) next() (time.Duration, bool) {
	if len(f.inFlight) == 0 {
		return 0, false
	}
	return f.inFlight[0].at, true
}

// arrival returns the first packet that has arrived by now, or nil.
func (f *fabric) arrival(now time.Duration) *packet {
	for len(f.inFlight) > 0 && f.inFlight[0].at <= now {
		switch p := f.inFlight[0]; {
		case p.stage == delivery:
			heap.Pop(&f.inFlight)
			return p
		case f.pass(p):
			heap.Fix(&f.inFlight, 0)
		default:
			heap.Pop(&f.inFlight)
		}
	}
	return nil
}

// pass moves p through its stage, or returns false if that is full.
func (f *fabric) pass(p *packet) (ok bool) {
	switch p.stage {
	case flowLimit:
		busy := f.flows[p.flow]
		ok = p.occupy(&busy, f.flowRate)
		f.flows[p.flow] = busy
	case uplink:
		ok = p.occupy(&f.uplinks[p.from], f.rate)
		p.at += f.roundTrip / 2
	default:
		ok = p.occupy(&f.downlinks[p.to], f.rate)
		p.at = f.downlinks[p.to]
	}
	p.stage++
	return ok
}

// occupy has p wait for a queue, and then keep that busy.
func (p *packet) occupy(busy *time.Duration, mbits float64) bool {
	if *busy > p.at+maxBacklog {
		return false
	}
	p.at = max(p.at, *busy)
	*busy = p.at + time.Duration(float64(8*p.wireSize)*float64(time.Microsecond)/mbits)
	return true
}

// byTime is a [heap.Interface].
type byTime []*packet

func (b byTime) Len() int      { return len(b) }
func (b byTime) Swap(i, j int) { b[i], b[j] = b[j], b[i] }
func (b byTime) Less(i, j int) bool {
	return b[i].at < b[j].at || b[i].at == b[j].at && b[i].number < b[j].number
}

func (b *byTime) Push(p any) { *b = append(*b, p.(*packet)) }

func (b *byTime) Pop() any {
	last := (*b)[len(*b)-1]
	*b = (*b)[:len(*b)-1]
	return last
}
