package plan

import (
	"fmt"
	"strings"

	"lccl/backends"
)

// An Area is some memory that steps address.
type Area uint8

// The areas. Those from Blocks on are scratch, and keep nothing from one stage to the next.
const (
	In Area = iota
	Out
	// Ours and Theirs are this rank's encoded fingerprint, and room for another's.
	Ours
	Theirs
	// Balance is this rank's [Plan.Balance].
	Balance
	// Blocks has what each host gives to a small operation, and Result what comes of them.
	Blocks
	Result
	// Held has what this rank holds for others, and Inbox what has come for it to reduce.
	Held
	Inbox

	// Areas is how many there are.
	Areas
)

var areaNames = [Areas]string{"in", "out", "ours", "theirs", "balance", "blocks", "result", "held", "inbox"}

// A Range is bytes [Offset, Offset+Size) of an area.
type Range struct {
	Area         Area
	Offset, Size int
}

func (r Range) String() string {
	return fmt.Sprintf("%s[%d:%d]", areaNames[r.Area], r.Offset, r.Offset+r.Size)
}

// window returns as much of bytes [offset, offset+size) of r as it has.
func (r Range) window(offset, size int) Range {
	offset = min(offset, r.Size)
	return Range{r.Area, r.Offset + offset, min(size, r.Size-offset)}
}

// A Span is the bytes of its ranges, one after another.
type Span []Range

// spanOf leaves out empty ranges, and makes one of those that adjoin.
func spanOf(ranges ...Range) (s Span) {
	for _, r := range ranges {
		last := len(s) - 1
		switch {
		case r.Size == 0:
		case last >= 0 && s[last].Area == r.Area && s[last].Offset+s[last].Size == r.Offset:
			s[last].Size += r.Size
		default:
			s = append(s, r)
		}
	}
	return s
}

// Size returns the bytes in s.
func (s Span) Size() (size int) {
	for _, r := range s {
		size += r.Size
	}
	return size
}

// An Action is what a step does.
type Action uint8

// The actions. Each comment says which fields of the Step it uses.
const (
	// Send posts From for Peer.
	Send Action = iota + 1
	// Recv posts To for what comes from Peer, as part of Transfer unless that is 0.
	Recv
	// Wait waits for Transfer, or if that is 0 for all that is posted.
	Wait
	// Push gets what is posted moving, and waits for nothing.
	Push
	// Copy copies From to To, which is the same memory or apart from it.
	Copy
	// Reduce combines the ranges of From, one from each host, into To with Op.
	// Spare is as much of Inbox as each, for bytes that do not lie side by side.
	Reduce
	// OnHost runs Collective among this host's ranks, with From and To as its input and output.
	// Its root Peer and its counts are the host's own.
	OnHost
	// Compare fails the operation unless Theirs, which came from Peer, is Ours.
	Compare
	// Agreed says that all ranks have been compared.
	Agreed
	// CheckBalance fails the operation unless From, the sum of all ranks' balances, is zero.
	CheckBalance
)

var actionNames = [...]string{
	Send: "send", Recv: "recv", Wait: "wait", Push: "push", Copy: "copy", Reduce: "reduce",
	OnHost: "on host", Compare: "compare", Agreed: "agreed", CheckBalance: "check balance",
}

// A Step is one thing that a rank does. A rank takes its steps in order.
type Step struct {
	Action     Action
	Collective backends.Kind
	// DType is that of the elements in From and To.
	DType          backends.DType
	Op             backends.ReduceOp
	Peer, Transfer int
	From, To       Span
	Spare          Range
	// These are as [backends.Op]'s InCounts and OutCounts.
	FromCounts, ToCounts []int
}

func (s Step) String() string {
	text := actionNames[s.Action]
	switch s.Action {
	case Send, Recv, Compare:
		text += fmt.Sprint(" rank ", s.Peer)
	case OnHost:
		text += " " + s.Collective.String()
	default:
	}
	if len(s.From) > 0 {
		text += fmt.Sprint(" from ", s.From)
	}
	if len(s.To) > 0 {
		text += fmt.Sprint(" to ", s.To)
	}
	if s.Transfer != 0 {
		text += fmt.Sprint(" in transfer ", s.Transfer)
	}
	return text
}

// A Stage is a part of a plan whose scratch memory is bounded, whatever the size of the operation.
type Stage struct {
	Steps []Step
	// Transfers is the highest that a step names.
	Transfers int
	// Scratch has the bytes that the steps need of each scratch area.
	Scratch [Areas]int
}

func (s *Stage) String() string {
	var text strings.Builder
	for _, step := range s.Steps {
		fmt.Fprintln(&text, step)
	}
	return text.String()
}

// scratch reserves the first size bytes of an area.
func (s *Stage) scratch(area Area, size int) Range {
	s.Scratch[area] = max(s.Scratch[area], size)
	return Range{area, 0, size}
}

func (s *Stage) newTransfer() int {
	s.Transfers++
	return s.Transfers
}

func (s *Stage) add(step Step) { s.Steps = append(s.Steps, step) }

func (s *Stage) send(peer int, from Range) {
	if from.Size > 0 {
		s.add(Step{Action: Send, Peer: peer, From: Span{from}, DType: backends.Uint8})
	}
}

func (s *Stage) recv(peer int, to Range, transfer int) {
	if to.Size > 0 {
		s.add(Step{Action: Recv, Peer: peer, To: Span{to}, Transfer: transfer, DType: backends.Uint8})
	}
}

func (s *Stage) wait(transfer int) { s.add(Step{Action: Wait, Transfer: transfer}) }
func (s *Stage) waitForAll()       { s.wait(0) }

func (s *Stage) copy(to, from Span) {
	if len(to) > 0 {
		s.add(Step{Action: Copy, From: from, To: to, DType: backends.Uint8})
	}
}
