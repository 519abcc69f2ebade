package ptx

import "lccl/internal/cuda"

const (
	// Failed is the bit of a [Gate]'s word that says that its operation has failed.
	Failed uint64 = 1 << 63
	// MaxFills is how many fills one launch of a [Gate] takes.
	MaxFills = 32
	// gateThreads is small, since only a failure gives work to more than one of them.
	gateThreads = 128
)

// A Fill sets Size bytes to Byte.
type Fill struct {
	To   cuda.Pointer
	Size int
	Byte byte
}

// A Gate follows an operation. It holds back its stream until the uint64 Word is at least Value. That
// has no timeout: whoever gives up sets [Failed] there. The gate then makes its fills, as it does if Word is 0.
type Gate struct {
	Word  cuda.Pointer
	Value uint64
	// Stop, which may be 0, is that of the operation's kernels. If it is set, the gate makes its fills too.
	Stop cuda.Pointer
	// The uint64 Reached is set to 1 first, and 1 is added to the uint64 Count last. Either may be 0.
	Reached, Count cuda.Pointer
}

// A GateArgument is one launch of a [Gate], with the first Used of Fills.
type GateArgument struct {
	Gate  Gate
	Used  int
	Fills [MaxFills]Fill
}

// Gate launches g, once for each [MaxFills] of fills.
func (k *Kernels) Gate(s cuda.Stream, g Gate, fills []Fill) error {
	for {
		a := GateArgument{Gate: g}
		a.Used = copy(a.Fills[:], fills)
		if fills = fills[a.Used:]; len(fills) > 0 {
			a.Gate.Count = 0
		}
		if err := cuda.Launch(s, k.gate, 1, min(k.threads, gateThreads), &a); err != nil || len(fills) == 0 {
			return err
		}
		g.Reached = 0
	}
}
