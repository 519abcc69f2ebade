package relay

import (
	"errors"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/internal/clock"
	"lccl/internal/cuda"
	"lccl/internal/digest"
)

// A collective runs in rounds. Round k takes piece k of each source to the host, runs
// one collective there, and brings back piece k of each sink. Its first commands only take;
// each later one brings back a round, and takes the next that uses the same areas.
//
// A piece is taken before it, or any later one, is overwritten, so a collective may be in
// place. An element's bits on the host do not depend on its offset, nor on the pieces.
type collective struct {
	// whole has the fields of each round's operation that do not change.
	whole backends.Op
	// A side has no span, one, or one for each rank.
	sources, sinks []gpu.Span
	piece, rounds  int
	timeout        time.Duration

	// A gather or a scatter is an all-to-all with many empty parts. The part that
	// a rank sends to itself stays on the device, and is in neither side.
	ownSource, ownSink gpu.Span
}

func (e *engine) planCollective(op *gpu.Op) *collective {
	c := &collective{
		whole: backends.Op{Kind: op.Kind, DType: op.DType, Reduce: op.Reduce, Factor: op.Factor, Seq: op.Seq, Peer: op.Peer},
		piece: e.cuts.area, timeout: op.Timeout,
	}
	in, out, isRoot := []gpu.Span{op.In}, []gpu.Span{op.Out}, op.Peer == e.rank
	// Ranks that agree on the first round must agree on all, so it carries the whole sizes.
	var sizes []gpu.Span
	switch op.Kind {
	case backends.Barrier:
	case backends.Broadcast:
		c.sources, c.sinks, sizes = onlyIf(isRoot, in), onlyIf(!isRoot, out), in
	case backends.AllReduce:
		c.sources, c.sinks, sizes = in, out, in
	case backends.Reduce:
		c.sources, c.sinks, sizes = in, onlyIf(isRoot, out), in
	case backends.AllGather:
		c.sources, c.sinks, c.piece, sizes = in, slices.Clone(op.OutParts), e.cuts.cell, op.OutParts
	case backends.ReduceScatter:
		c.sources, c.sinks, c.piece, sizes = slices.Clone(op.InParts), out, e.cuts.cell, op.InParts
	default:
		c.planExchange(e, op)
	}
	c.whole.Shape = digest.Of(op.Shape, int(op.Kind), int(op.DType), op.Peer)
	for _, s := range sizes {
		c.whole.Shape = digest.Of(c.whole.Shape, s.Size)
	}
	c.rounds = max(1, gpu.Pieces(c.piece, c.sources...), gpu.Pieces(c.piece, c.sinks...))
	return c
}

func onlyIf(wanted bool, spans []gpu.Span) []gpu.Span {
	if wanted {
		return spans
	}
	return nil
}

func (c *collective) planExchange(e *engine, op *gpu.Op) {
	c.whole.Kind, c.whole.Peer, c.piece = backends.AllToAll, 0, e.cuts.cell
	c.sources, c.sinks = slices.Clone(op.InParts), slices.Clone(op.OutParts)
	c.ownSource, c.ownSink = c.sources[e.rank], c.sinks[e.rank]
	c.sources[e.rank], c.sinks[e.rank] = gpu.Span{}, gpu.Span{}
}

// lead is how many rounds are taken to the host before the first comes back.
func (c *collective) lead() int { return min(c.rounds, depth) }

func (c *collective) patience() time.Duration { return c.timeout }

func (c *collective) commands() int { return c.lead() + c.rounds }

func (c *collective) run(e *engine) error {
	err := c.runRounds(e)
	if errors.Is(err, backends.ErrMismatch) {
		return &gpu.Mismatch{Seq: c.whole.Seq, Err: err} // the host has seen only pieces, and would name their sizes
	}
	return err
}

func (c *collective) runRounds(e *engine) (err error) {
	first := e.copier.nextTicket()
	for k := range c.lead() {
		if err := e.copier.order(c.take(e, k, nil)...); err != nil {
			return err
		}
	}
	// The host waits for the stream, so that no failure of this operation cuts an earlier one short.
	if err := e.copier.await(first); err != nil {
		return err
	}
	hostRounds := c.rounds
	if c.whole.Kind == backends.AllToAll {
		if hostRounds, err = c.agreeOnParts(e); err != nil {
			return err
		}
	}
	last := c.rounds - 1
	for k := range hostRounds {
		// Command k has filled round k's outbound area, and emptied its inbound one.
		if err := e.copier.await(first + uint64(min(k, last))); err != nil {
			return err
		}
		if err := c.runOnHost(e, c.round(e, k)); err != nil {
			return err
		}
		if k < last {
			if err := e.copier.order(c.take(e, k+depth, c.bring(e, k))...); err != nil {
				return err
			}
		}
	}
	return e.copier.order(append(c.bring(e, last), move{c.ownSink.Pointer, c.ownSource.Pointer, c.ownSink.Size})...)
}

// agreeOnParts compares the two ends of each part of an all-to-all, and returns the most
// rounds that any rank has. A rank that finds a mismatch joins no round, so none ends.
func (c *collective) agreeOnParts(e *engine) (rounds int, err error) {
	const words = 2
	told, heard := make([]int64, words*e.size), make([]int64, words*e.size)
	for r, source := range c.sources {
		told[words*r], told[words*r+1] = int64(source.Size), int64(c.rounds)
	}
	told[words*e.rank] = int64(c.ownSource.Size)
	op := c.whole
	op.DType, op.In, op.Out = backends.Int64, backends.Slice(told), backends.Slice(heard)
	if err := c.runOnHost(e, &op); err != nil {
		return 0, err
	}
	for r, sink := range c.sinks {
		if r == e.rank {
			sink = c.ownSink
		}
		if sent, dtype := int(heard[words*r]), c.whole.DType; sent != sink.Size {
			return 0, backends.Faultf(backends.ErrMismatch, slices.Compact([]int{min(r, e.rank), max(r, e.rank)}),
				"rank %d sends %d %v to rank %d, which expects %d", r, dtype.Count(sent), dtype, e.rank, dtype.Count(sink.Size))
		}
		rounds = max(rounds, int(heard[words*r+1]))
	}
	return rounds, nil
}

// take adds to moves those that lay round k's pieces end to end in its outbound area.
func (c *collective) take(e *engine, k int, moves []move) []move {
	to := e.copier.outbound[k%depth].Pointer
	for _, source := range c.sources {
		p := source.Piece(c.piece, k)
		moves, to = append(moves, move{to, p.Pointer, p.Size}), to.Add(p.Size)
	}
	return moves
}

// bring returns the moves that deliver round k's pieces from its inbound area.
func (c *collective) bring(e *engine, k int) []move {
	moves, from := make([]move, 0, len(c.sinks)+len(c.sources)+1), e.copier.inbound[k%depth].Pointer
	for _, sink := range c.sinks {
		p := sink.Piece(c.piece, k)
		moves, from = append(moves, move{p.Pointer, from, p.Size}), from.Add(p.Size)
	}
	return moves
}

// round returns the host's operation in round k.
func (c *collective) round(e *engine, k int) *backends.Op {
	op := c.whole
	in, inCounts := c.side(e.copier.outbound[k%depth], c.sources, k)
	out, outCounts := c.side(e.copier.inbound[k%depth], c.sinks, k)
	op.In, op.Out = in, out
	switch op.Kind {
	case backends.Broadcast:
		if c.sources != nil {
			op.Out = in
		} else {
			op.In = out
		}
	case backends.AllGather:
		op.OutCounts = outCounts
	case backends.ReduceScatter:
		op.InCounts = inCounts
	case backends.AllToAll:
		op.InCounts, op.OutCounts = inCounts, outCounts
	default:
	}
	return &op
}

// side returns the part of area that holds piece k of each span, and their lengths.
func (c *collective) side(area cuda.Pinned, spans []gpu.Span, k int) (b backends.Buffer, counts []int) {
	if spans == nil {
		return b, nil
	}
	total, counts := 0, make([]int, len(spans))
	for i, s := range spans {
		size := s.Piece(c.piece, k).Size
		total, counts[i] = total+size, c.whole.DType.Count(size)
	}
	b, _ = backends.Bytes(area.Bytes[:total], c.whole.DType) // pieces are whole elements
	return b, counts
}

func (c *collective) runOnHost(e *engine, op *backends.Op) error {
	execution, err := e.host.Start(op)
	for began, done := clock.Now(), err != nil; !done && err == nil; {
		if done, err = execution.Advance(min(hostPatience, c.timeout)); !done {
			err = e.overdue(execution, began, c.timeout)
		}
	}
	return err
}

// overdue returns an error if a wait on the host has outlasted its operation's timeout by the
// grace. Package gpu gives up sooner, unless it is held in the driver, whose queue is full.
func (e *engine) overdue(execution backends.Execution, since clock.Instant, timeout time.Duration) error {
	if clock.Now().Sub(since)-e.grace < timeout {
		return nil
	}
	late, who := execution.Awaited()
	return backends.Faultf(backends.ErrTimeout, late, "waited %v for %s", timeout, who)
}
