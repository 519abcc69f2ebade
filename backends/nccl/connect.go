package nccl

import (
	"context"
	"errors"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/connecting"
	"lccl/backends/internal/gpu"
	"lccl/backends/nccl/internal/libnccl"
	"lccl/internal/cuda"
)

const (
	// cleanUpTime bounds the wait for a communicator that has failed to connect to be freed.
	cleanUpTime = time.Second
	// revokeTime is how long a shrink waits for its parent to come to rest, before it does without.
	revokeTime = 3 * time.Second
)

func (p provider) Connect(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	if err := p.agreeToConnect(ctx, s); err != nil {
		return nil, err
	}
	type hello struct{ HasParent, SharesResources bool }
	parent, excluded := usableParent(ctx, s.Predecessor)
	hellos, err := gpu.Share(ctx, s.Host, hello{parent != nil, isOn(s, "NCCL_COMM_SPLIT_SHARE_RESOURCES")})
	if err != nil {
		return nil, err
	}
	e, err := newEngine(s)
	if err != nil {
		return nil, err
	}
	// Communicators that share resources share their abort flag: one group's failure
	// would end another's kernels, and nothing would say that its results are wrong.
	e.splittable = !slices.ContainsFunc(hellos, func(c hello) bool { return c.SharesResources })
	if slices.ContainsFunc(hellos, func(c hello) bool { return !c.HasParent }) {
		return e.ready(ctx, e.init(ctx, s.Host))
	}
	return e.ready(ctx, e.descend(ctx, parent, func(comm, child *libnccl.Comm) error {
		return comm.Shrink(excluded, child)
	}))
}

// agreeToConnect fails on all ranks if any has an objection.
func (p provider) agreeToConnect(ctx context.Context, s *gpu.Setup) error {
	mine := p.Objection(s)
	if fault, ok := errors.AsType[*backends.Fault](mine); ok {
		mine = errors.New(fault.Detail)
	}
	rank, objection, err := gpu.FirstObjection(ctx, s.Host, mine)
	if rank < 0 {
		return err
	}
	if rank == s.Rank {
		objection = mine.Error() // in full
	}
	return backends.Faultf(backends.ErrUnsupported, []int{rank}, "rank %d cannot use NCCL: %s", rank, objection)
}

// usableParent returns the predecessor's engine if ncclCommShrink can work on it, and the ranks that it has lost.
func usableParent(ctx context.Context, h *gpu.Predecessor) (parent *engine, excluded []int32) {
	if h == nil {
		return nil, nil
	}
	parent, ours := h.Engine.(*engine)
	if !ours || len(h.Members) == parent.size {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, revokeTime)
	defer cancel()
	if !parent.library.CanShrink || !parent.worker.wait(ctx) || parent.complete(ctx, (*libnccl.Comm).State) != nil {
		return nil, nil
	}
	for r := range parent.size {
		if !slices.Contains(h.Members, r) {
			excluded = append(excluded, int32(r))
		}
	}
	return parent, excluded
}

// newEngine returns an engine that has no communicator yet.
func newEngine(s *gpu.Setup) (*engine, error) {
	config, err := libnccl.NewConfig(s.Config.NCCL, s.Config.MaxChannels)
	if err != nil {
		return nil, backends.Faultf(backends.ErrUnsupported, []int{s.Rank}, "on rank %d, %v", s.Rank, err)
	}
	library, err := libnccl.Load()
	if err != nil {
		return nil, err
	}
	noteAlgorithms()
	return &engine{
		library: library, device: s.Device, rank: s.Rank, size: len(s.Peers), config: config,
		splittable: true, connected: map[libnccl.Route]bool{},
	}, nil
}

func (e *engine) init(ctx context.Context, host gpu.Host) error {
	var mine []byte
	if e.rank == 0 {
		err := e.device.Do(func() error {
			id, err := libnccl.NewUniqueID()
			mine = id[:]
			return err
		})
		if err != nil {
			return err
		}
	}
	ids, err := gpu.Share(ctx, host, mine)
	if err != nil {
		return err
	}
	var id libnccl.UniqueID
	if copy(id[:], ids[0]) != len(id) {
		return backends.Faultf(backends.ErrMismatch, []int{0}, "rank 0 shared no id for NCCL")
	}
	e.comm = libnccl.NewComm(e.config)
	return e.complete(ctx, func(comm *libnccl.Comm) error { return comm.Init(&id, e.rank, e.size) })
}

// descend gives e the communicator that derive makes of parent's. If it fails, so must parent, which has what is left.
func (e *engine) descend(ctx context.Context, parent *engine, derive func(comm, child *libnccl.Comm) error) error {
	err := parent.complete(ctx, func(comm *libnccl.Comm) error {
		parent.child = libnccl.NewComm(e.config)
		return derive(comm, parent.child)
	})
	if err == nil {
		err = parent.call(func(*libnccl.Comm) error {
			e.comm, parent.child = parent.child, nil
			return nil
		})
	}
	if err != nil {
		return err
	}
	return e.complete(ctx, (*libnccl.Comm).State)
}

// ready returns e if connecting it has succeeded, and otherwise frees it.
func (e *engine) ready(ctx context.Context, err error) (gpu.Engine, error) {
	if err == nil {
		err = e.device.Do(func() (err error) {
			e.token, err = cuda.Alloc(tokenSize)
			return err
		})
	}
	if err == nil {
		return e, nil
	}
	if ctx.Err() != nil {
		err = connecting.GivenUp(ctx, nil, "NCCL, which all ranks had reached (NCCL_DEBUG=INFO may say why)")
	}
	e.worker.start(e.discard)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
	defer cancel()
	e.worker.wait(ctx)
	return nil, e.explain(err)
}

// Split implements [gpu.Splitter]. The color that NCCL is given is the old rank of the
// new group's first, which unlike the program's is sure to fit an int.
func (e *engine) Split(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	switch {
	case s == nil:
		return nil, e.splitOff(ctx)
	case !e.splittable:
		return provider{}.Connect(ctx, s)
	}
	oldRanks, err := gpu.Share(ctx, s.Host, e.rank)
	if err != nil {
		return nil, err
	}
	child, err := newEngine(s)
	if err != nil {
		return nil, err
	}
	return child.ready(ctx, child.descend(ctx, e, func(comm, child *libnccl.Comm) error {
		return comm.Split(oldRanks[0], s.Rank, child)
	}))
}

// splitOff is the part in a split of a rank that joins no group. It makes one of itself and
// drops it: with NCCL_SPLIT_NOCOLOR, NCCL writes through a null pointer if the split fails.
func (e *engine) splitOff(ctx context.Context) error {
	if !e.splittable {
		return nil
	}
	alone, err := newEngine(&gpu.Setup{Peers: make([]gpu.Peer, 1), Device: e.device, Config: backends.Config{MaxChannels: 1}})
	if err != nil {
		return err
	}
	_, err = alone.ready(ctx, alone.descend(ctx, e, func(comm, child *libnccl.Comm) error {
		return comm.Split(e.rank, 0, child)
	}))
	if err == nil {
		alone.worker.start(alone.discard)
	}
	return err
}
