package processgroup

import (
	"slices"

	"lccl/backends"
	"lccl/internal/digest"
	"lccl/internal/parts"
	"lccl/internal/tags"
)

// check makes r.op what a backend expects of rank among size ranks, or says what is wrong with it.
func (r *Request) check(rank, size int) error {
	op := &r.op
	switch {
	case r.err != nil:
		return r.err
	case op.Kind == 0:
		return invalidf("the request is empty")
	case r.timeout < 0:
		return invalidf("the timeout is negative: %v", r.timeout)
	case op.Compression == 0 && op.Residual != nil:
		return invalidf("only a compressed all_reduce takes a residual")
	case op.Compression != 0 && op.Kind != backends.AllReduce:
		return invalidf("only all_reduce can be compressed")
	case op.Kind == backends.Barrier:
		return nil
	case op.Kind == backends.Batch:
		return r.checkBatch(rank, size)
	case r.window != nil:
		return r.checkAccess()
	case op.Tag < tags.Lowest:
		return invalidf("the tag %d is below %d", op.Tag, tags.Lowest)
	case (op.Peer < 0 || op.Peer >= size) && (op.Kind != backends.Recv || op.Peer != AnySource):
		role := "peer"
		if op.Kind.IsCollective() {
			role = "root"
		}
		return invalidf("invalid %s rank %d: the group has ranks 0 to %d", role, op.Peer, size-1)
	}
	if r.route != nil {
		if err := r.route.layOut(op, rank, size); err != nil {
			return err
		}
	}
	if r.fused != nil {
		if err := r.fused.layOut(op, size); err != nil {
			return err
		}
	}
	hasIn, hasOut := dropUnused(op, rank)
	if err := checkTypes(op, hasIn, hasOut); err != nil {
		return err
	}
	if op.Reduce == PremulSum != r.hasFactor {
		return invalidf("PREMUL_SUM, and nothing else, takes a factor")
	}
	if !op.Out.Writable() && (op.Kind != backends.Broadcast || op.Peer != rank) {
		return invalidf("the output is an expanded view, whose elements share memory")
	}
	if op.Compression != 0 {
		if err := checkCompression(op); err != nil {
			return err
		}
	}
	if op.Launch != nil {
		if err := checkAliasOnDevice(op, rank); err != nil {
			return err
		}
	}
	return checkLengths(op, rank, size)
}

// dropUnused clears the buffer that only a root has, and reports which buffers are left.
func dropUnused(op *backends.Op, rank int) (hasIn, hasOut bool) {
	traits := op.Kind.Traits()
	if traits.In.RootOnly && op.Peer != rank {
		op.In, op.InCounts, traits.In.Present = Buffer{}, nil, false
	}
	if traits.Out.RootOnly && op.Peer != rank {
		op.Out, op.OutCounts, traits.Out.Present = Buffer{}, nil, false
	}
	return traits.In.Present, traits.Out.Present
}

func checkTypes(op *backends.Op, hasIn, hasOut bool) error {
	in, out := op.In.DType(), op.Out.DType()
	switch {
	case hasIn && in == 0:
		return invalidf("there is no input")
	case hasOut && out == 0:
		return invalidf("there is no output")
	case hasIn && hasOut && in != out:
		return invalidf("mixed dtypes: the input is %v, the output %v", in, out)
	}
	if onDevice := op.Launch != nil; hasIn && op.In.OnDevice() != onDevice || hasOut && op.Out.OnDevice() != onDevice {
		return invalidf("mixed devices: a request on a stream has only device memory, and any other only host memory")
	}
	op.DType = max(in, out)
	if op.DType == backends.Bool && op.Reduce == Avg {
		op.Reduce = Sum // the mean is true if it is not zero, as is the sum
	}
	if op.Kind.Traits().Reducing && !op.DType.Supports(op.Reduce) {
		return invalidf("cannot use %v with %v", op.Reduce, op.DType)
	}
	return nil
}

func checkCompression(op *backends.Op) error {
	residual := backends.Slice(op.Residual)
	switch {
	case op.Compression != CompressInt8:
		return invalidf("unknown %v", op.Compression)
	case op.Launch != nil:
		return backends.Faultf(backends.ErrUnsupported, nil, "tensors on a GPU cannot be compressed, only those in host memory")
	case op.DType < backends.Float16 || op.DType > backends.Float64:
		return invalidf("cannot compress %v: only float16, bfloat16, float32 and float64", op.DType)
	case op.Reduce != Sum && op.Reduce != Avg:
		return invalidf("cannot compress with %v: only with SUM and AVG", op.Reduce)
	case op.Residual != nil && len(op.Residual) != op.In.Len():
		return invalidf("the residual has %d elements, but the input has %d", len(op.Residual), op.In.Len())
	case residual.Overlaps(op.In) || residual.Overlaps(op.Out):
		return invalidf("the residual overlaps the input or the output: give it memory of its own")
	}
	return nil
}

func checkLengths(op *backends.Op, rank, size int) (err error) {
	if op.In.DType() == 0 || op.Out.DType() == 0 {
		return nil
	}
	// What this rank gives to itself, and takes from itself.
	gives, takes, traits := op.In.Len(), op.Out.Len(), op.Kind.Traits()
	if traits.In.Parts {
		gives, err = ownCount("input", op.In, op.InCounts, rank, size)
	}
	if traits.Out.Parts && err == nil {
		takes, err = ownCount("output", op.Out, op.OutCounts, rank, size)
	}
	if err == nil && gives != takes {
		return invalidf("the input has %d elements for rank %d, but the output has room for %d", gives, rank, takes)
	}
	return err
}

// ownCount checks that b has a part for each rank, and returns the length of rank's.
func ownCount(what string, b Buffer, counts []int, rank, size int) (int, error) {
	if counts == nil {
		if b.Len()%size != 0 {
			return 0, invalidf("the %s's %d elements do not divide equally among %d ranks", what, b.Len(), size)
		}
		return b.Len() / size, nil
	}
	if len(counts) != size {
		return 0, invalidf("the %s has %d parts, but the group has %d ranks", what, len(counts), size)
	}
	left := b.Len()
	for _, count := range counts {
		if count < 0 || count > left {
			left = -1
			break
		}
		left -= count
	}
	if left != 0 {
		return 0, invalidf("the splits %v do not add up to the %s's %d elements", counts, what, b.Len())
	}
	return counts[rank], nil
}

func checkSparse(rows []int64, values Buffer, height, width int) error {
	const maxWidth = 1 << 40
	switch {
	case height < 0 || width < 0 || width > maxWidth:
		return invalidf("a sparse matrix cannot be %d by %d", height, width)
	case width == 0 && values.Len() != 0, width > 0 && (values.Len()%width != 0 || values.Len()/width != len(rows)):
		return invalidf("%d values are not %d rows of %d", values.Len(), len(rows), width)
	}
	for _, row := range rows {
		if row < 0 || row >= int64(height) {
			return invalidf("row %d is outside a sparse matrix of %d rows", row, height)
		}
	}
	return nil
}

// checkRepeats checks that outs have the lengths of ins, over and over.
func checkRepeats(outs, ins []Buffer) error {
	if len(ins) == 0 || len(outs)%len(ins) != 0 {
		return invalidf("%d outputs cannot hold %d inputs from each rank", len(outs), len(ins))
	}
	for i, out := range outs {
		if in := ins[i%len(ins)]; in.Len() != out.Len() {
			return invalidf("output %d has %d elements, but input %d has %d", i, out.Len(), i%len(ins), in.Len())
		}
	}
	return nil
}

// layOut joins the tensors into op's two buffers, so that a rank's part is its part of each tensor in turn.
func (f *fused) layOut(op *backends.Op, size int) (err error) {
	if len(f.ins) != len(f.outs) || len(f.ins) == 0 {
		return invalidf("a coalesced operation needs as many outputs as inputs, and some: not %d and %d",
			len(f.outs), len(f.ins))
	}
	inParts, outParts := 1, 1
	if op.Kind.Traits().In.Parts {
		inParts = size
	}
	if op.Kind.Traits().Out.Parts {
		outParts = size
	}
	for i, in := range f.ins {
		if out := f.outs[i]; in.Len()%inParts != 0 || out.Len()%outParts != 0 || in.Len()/inParts != out.Len()/outParts {
			return invalidf("input %d has %d elements, which does not fit an output of %d among %d ranks",
				i, in.Len(), out.Len(), size)
		}
	}
	op.Out, op.In, err = joinBoth(interleave(f.outs, outParts), interleave(f.ins, inParts))
	return err
}

func interleave(tensors []Buffer, n int) []Buffer {
	pieces := make([]Buffer, 0, n*len(tensors))
	for part := range n {
		for _, t := range tensors {
			pieces = append(pieces, parts.Of(t, nil, part, n))
		}
	}
	return pieces
}

// checkAccess is check for a request that uses a window.
func (r *Request) checkAccess() error {
	op, o := &r.op, &r.window.options
	switch {
	case r.hasFactor:
		return invalidf("PREMUL_SUM, and nothing else, takes a factor")
	case r.onStream != o.OnDevice, o.OnDevice && r.ordinal != o.Device:
		return invalidf("mixed devices: a request is on a stream if, and only if, its window is on that GPU")
	case op.Kind == backends.Fence, op.Kind == backends.Quiet, op.Kind == backends.WaitSignal && op.Peer == AnySource:
		return nil
	}
	return r.window.group.checkPeer(op.Peer)
}

func (g *Group) checkPeer(peer int) error {
	if peer < 0 || peer >= g.size {
		return invalidf("invalid peer rank %d: the group has ranks 0 to %d", peer, g.size-1)
	}
	return nil
}

func (r *Request) checkBatch(rank, size int) error {
	if !r.onStream {
		return invalidf("a batch needs a stream: messages on the host need no batch")
	}
	launch := *r.op.Launch
	launch.Messages, r.op.Launch = slices.Clone(launch.Messages), &launch
	for i := range launch.Messages {
		m := Request{op: launch.Messages[i]}
		m.op.Launch = &launch
		if err := m.check(rank, size); err != nil {
			return err
		}
		launch.Messages[i] = m.op
	}
	return nil
}

// checkAliasOnDevice refuses outputs that share memory, as the host cannot look at their results. An
// all-reduce in place goes through a copy there, and gives them equal values if they do so on every rank.
func checkAliasOnDevice(op *backends.Op, rank int) error {
	switch {
	case !op.Out.Aliased(), op.Kind == backends.Broadcast && op.Peer == rank:
	case op.Kind == backends.AllReduce && op.In.Equal(op.Out):
		op.Shape = digest.Of(op.Shape, aliasedShape)
	default:
		return invalidf("outputs on a GPU share memory: give each output memory of its own")
	}
	return nil
}

func joinBoth(outs, ins []Buffer) (out, in Buffer, err error) {
	if out, err = backends.Join(outs...); err == nil {
		in, err = backends.Join(ins...)
	}
	return out, in, err
}
