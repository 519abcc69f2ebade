package ptx

import "lccl/internal/cuda"

const (
	// Failed is the bit of a [Latch]'s word that says that its operation has failed.
	Failed uint64 = 1 << 63
	// MaxFills is how many fills one launch of a [Latch] takes.
	MaxFills = 32
	// latchThreads is small, since only a failure gives work to more than one of them.
	latchThreads = 128
)

// A Fill sets Size bytes to Byte.
type Fill struct {
	To   cuda.Pointer
	Size int
	Byte byte
}

// A Latch follows an operation. It holds back its stream until the uint64 Word is at least Value. That
// has no timeout: whoever gives up sets [Failed] there. The latch then makes its fills, as it does if Word is 0.
type Latch struct {
	Word  cuda.Pointer
	Value uint64
	// Stop, which may be 0, is that of the operation's kernels. If it is set, the latch waits for [Failed].
	Stop cuda.Pointer
	// It also does if one of the CheckCount at Checks fails. It then copies that [Check]'s labels,
	// and last its Source, to Report, unless there is one already.
	Checks     cuda.Pointer
	CheckCount int
	Report     cuda.Pointer
	// The uint64 Reached is set to 1 first, and 1 is added to the uint64 Count last. Either may be 0.
	Reached, Count cuda.Pointer
}

// A LatchArgument is one launch of a [Latch], with the first Used of Fills.
type LatchArgument struct {
	Latch Latch
	Used  int
	Fills [MaxFills]Fill
}

// Latch launches g, once for each [MaxFills] of fills.
func (k *Kernels) Latch(s cuda.Stream, g Latch, fills []Fill) error {
	for {
		a := LatchArgument{Latch: g}
		a.Used = copy(a.Fills[:], fills)
		if fills = fills[a.Used:]; len(fills) > 0 {
			a.Latch.Count = 0
		}
		if err := cuda.Launch(s, k.latch, 1, min(k.threads, latchThreads), &a); err != nil || len(fills) == 0 {
			return err
		}
		g.Reached, g.CheckCount = 0, 0
	}
}
