package plan

import (
	"lccl/backends"
	"lccl/backends/lccl/internal/transport"
)

// A Phase is a position in the pipeline.
type Phase uint8

// The phases.
const (
	// Offer makes this host's share of a segment, and posts it for sending.
	Offer Phase = iota
	// Receive posts the buffers for what other hosts offer. It is apart from Offer
	// so that sending, which needs no memory here, can be a whole round trip ahead.
	Receive
	// Combine reduces what has come, and posts the second step if there is one.
	Combine
	// Deliver waits for that, and shares the results on this host.
	Deliver

	// Phases is how many there are.
	Phases
)

// A Transfer names some of a segment's sends and receives, which are waited for together.
type Transfer uint8

// The transfers.
const (
	Fingerprints Transfer = iota
	First
	Second

	// Transfers is how many there are.
	Transfers
)

// An Action is what a step does.
type Action uint8

// The actions. Each comment says which fields of the Step it uses.
const (
	// Send posts From for Peer, with Tag, as part of Transfer.
	Send Action = iota + 1
	// Recv posts To for what comes from Peer with Tag, as part of Transfer.
	Recv
	// Wait waits for Transfer.
	Wait
	// Copy copies From to To, which is the same memory or apart from it.
	Copy
	// Reduce combines the ranges of From, one from each host, into To with Op and Weights.
	Reduce
	// OnHost runs Collective among this host's ranks, with From and To as its input and output.
	// Its root Peer and its counts are the host's own.
	OnHost
	// Quantize encodes From, plus Residual if that is not empty, into To.
	Quantize
	// Remember replaces Residual with what a Quantize of the same ranges has lost.
	Remember
	// Dequantize adds up what the ranges of From encode, times Weights if there are any, into To.
	Dequantize
	// Compare fails the operation unless each header in From, which came from that one of Peers, has our fingerprint.
	Compare
	// CheckBalance goes on with the [Plan.Diagnosis] unless From, the sum of all ranks' balances, is zero.
	CheckBalance
	// CheckLengths fails the operation unless Lengths says that each rank sends what this one expects.
	CheckLengths
	// Confirm goes on with the [Plan.Confirmation] if any rank has sent the collective while it was held.
	Confirm
	// Agreed says that all ranks have been compared, and AwaitAgreement waits for that.
	Agreed
	AwaitAgreement
)

// A Step is one thing that a rank does.
type Step struct {
	Action     Action
	Collective backends.Kind
	// DType is that of the elements in From and To, but for those that are encoded.
	DType    backends.DType
	Op       backends.ReduceOp
	Tag      transport.Tag
	Transfer Transfer
	Peer     int
	From, To Span
	Residual Range
	Weights  []float64
	Peers    []int
	// These are as [backends.Op]'s InCounts and OutCounts.
	FromCounts, ToCounts []int
}

// A Segment is a part of a plan whose scratch memory is bounded, whatever the size of the operation.
type Segment struct {
	// Steps has each phase's, which are taken in order.
	Steps [Phases][]Step
	// Scratch has the bytes that they need of Staging and Inbox.
	Scratch [Areas]int
	// Traffic is the bytes that they send and receive.
	Traffic int
	// TwoSteps is set if some of those cross the network only after others have.
	TwoSteps bool
}

// A builder adds steps to a Segment.
type builder struct {
	*Segment
	phase Phase
	// oneStream is [Planner.sharesStream].
	oneStream bool
}

// enter goes on to phase, unless that has been passed.
func (s *builder) enter(phase Phase) { s.phase = max(s.phase, phase) }

// take returns more of a scratch area, from the start of a cache line.
func (s *builder) take(area Area, size int) Range {
	r := Range{area, s.Scratch[area], size}
	s.Scratch[area] += (size + 63) &^ 63
	return r
}

func (s *builder) add(step Step) { s.Steps[s.phase] = append(s.Steps[s.phase], step) }

func (s *builder) send(peer int, tag transport.Tag, from Range, t Transfer) {
	if from.Size > 0 {
		s.post(Step{Action: Send, Peer: peer, Tag: tag, From: Span{from}, Transfer: t})
	}
}

func (s *builder) recv(peer int, tag transport.Tag, to Range, t Transfer) {
	if to.Size > 0 {
		s.post(Step{Action: Recv, Peer: peer, Tag: tag, To: Span{to}, Transfer: t})
	}
}

func (s *builder) post(step Step) {
	if step.DType = backends.Uint8; s.oneStream && step.Tag != agreementTag {
		s.enter(Combine) // since one phase alone may use a stream
		step.Tag = firstStepTag
	}
	s.Traffic += step.From.Size() + step.To.Size()
	s.TwoSteps = s.TwoSteps || step.Transfer == Second
	s.add(step)
}

func (s *builder) wait(t Transfer) { s.add(Step{Action: Wait, Transfer: t}) }

func (s *builder) copy(to, from Span) {
	if len(to) > 0 {
		s.add(Step{Action: Copy, From: from, To: to, DType: backends.Uint8})
	}
}
