package plan

import (
	"fmt"
	"strings"
)

// The tests print plans, to compare them with text and to say where one is stuck.

var areaNames = [Areas]string{"in", "out", "residual", "ours", "balance", "token", "lengths", "staging", "inbox"}

func (r Range) String() string {
	return fmt.Sprintf("%s[%d:%d]", areaNames[r.Area], r.Offset, r.Offset+r.Size)
}

var phaseNames = [Phases]string{"offer", "receive", "combine", "deliver"}

var transferNames = [Transfers]string{"fingerprints", "first", "second"}

var actionNames = [...]string{
	Send: "send", Recv: "recv", Wait: "wait", Copy: "copy", Reduce: "reduce", OnHost: "on host",
	Quantize: "quantize", Remember: "remember", Dequantize: "dequantize", Compare: "compare",
	CheckBalance: "check balance", CheckLengths: "check lengths", Confirm: "confirm",
	Agreed: "agreed", AwaitAgreement: "await agreement",
}

func (s Step) String() string {
	text := actionNames[s.Action]
	switch s.Action {
	case Send, Recv:
		text += fmt.Sprintf(" %s, rank %d, tag %d,", transferNames[s.Transfer], s.Peer, s.Tag)
	case Wait:
		text += " " + transferNames[s.Transfer]
	case Compare:
		text += fmt.Sprint(" ranks ", s.Peers)
	case OnHost:
		text += " " + s.Collective.String()
	}
	if len(s.From) > 0 {
		text += fmt.Sprint(" from ", s.From)
	}
	if len(s.To) > 0 {
		text += fmt.Sprint(" to ", s.To)
	}
	return text
}

func (s *Segment) String() string {
	var text strings.Builder
	for phase, steps := range s.Steps {
		for _, step := range steps {
			fmt.Fprintf(&text, "%s: %v\n", phaseNames[phase], step)
		}
	}
	return text.String()
}
