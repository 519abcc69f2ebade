package peermem

import (
	"context"
	"fmt"
	"slices"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/ptx"
	"lccl/backends/lccl/internal/device/ipcmem"
	"lccl/internal/cuda"
	"lccl/internal/nvml"
)

// A Locator returns the number of the symmetric window that holds all of s, or 0, and where each rank's starts.
type Locator func(s gpu.Span) (number uint64, starts []cuda.Pointer)

// An offer is what a rank can do.
type offer struct {
	Channels int
	// PCIe is set if some peer is known to be out of NVLink's reach.
	PCIe      bool
	Objection string
}

// Connect returns this rank's engine. All of s's ranks call it, and
// either all of them get [backends.ErrUnsupported], with the reason, or none.
func Connect(ctx context.Context, s *gpu.Setup, t *Tuning, locate Locator) (*Engine, error) {
	if len(s.Peers) > ptx.MaxRanks {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "there are more than %d ranks", ptx.MaxRanks)
	}
	if far := slices.IndexFunc(s.Peers, func(p gpu.Peer) bool { return p.Host != s.Peers[0].Host }); far >= 0 {
		return nil, refusal(far, "is on another host than rank 0")
	}
	e := &Engine{device: s.Device, kernels: s.Kernels, grace: t.Grace, locate: locate, argument: new(ptx.Collective)}
	if err := e.connect(ctx, s, t); err != nil {
		e.Close(ctx)
		return nil, err
	}
	return e, nil
}

func refusal(rank int, why string) error {
	return backends.Faultf(backends.ErrUnsupported, []int{rank}, "rank %d %s", rank, why)
}

func (e *Engine) connect(ctx context.Context, s *gpu.Setup, t *Tuning) error {
	mine := survey(s, t, nvml.Between)
	err := s.Device.Do(func() (err error) {
		if e.order.last, err = cuda.NewEvent(); err != nil {
			return err
		}
		if e.stop, err = ptx.NewStopper(); err != nil {
			_ = e.order.last.Destroy() // the failure matters more
		}
		return err
	})
	if err != nil {
		mine.Objection = fmt.Sprintf("cannot prepare its kernels: %.120s", err)
	}
	offers, err := gpu.Share(ctx, s.Host, mine)
	if err != nil {
		return err
	}
	if e.layout, err = settle(s.Rank, offers, t); err != nil {
		return err
	}
	e.staging, err = ipcmem.Register(ctx, s.Host, s, e.layout.stagingSize(), gpu.Span{})
	return err
}

// survey looks at the links from this rank's GPU. Where NVML does not know one, mapping the memory will tell.
func survey(s *gpu.Setup, t *Tuning, between func(uuid, other string) (nvml.Link, error)) (o offer) {
	sharers := 0
	for rank, peer := range s.Peers {
		if peer.UUID == s.Device.UUID {
			sharers++
		} else if link, err := between(s.Device.UUID, peer.UUID); err == nil {
			o.PCIe = o.PCIe || !link.NVLink
			if !link.PeerAccess {
				o.Objection = fmt.Sprintf("has no peer access to the GPU of rank %d", rank)
			}
		}
	}
	// A channel takes a whole multiprocessor, and spins there until the other ranks' ends of it have one too.
	o.Channels = s.Device.Processors / (t.Crowd * sharers)
	if s.Config.MaxChannels > 0 {
		o.Channels = min(o.Channels, s.Config.MaxChannels)
	}
	return o
}

// settle returns the layout that suits all offers.
func settle(rank int, offers []offer, t *Tuning) (layout, error) {
	l := layout{rank: rank, ranks: len(offers), channels: ptx.MaxChannels, minPiece: t.MinPiece, oneStep: t.OneStep}
	for r, o := range offers {
		if o.Objection != "" {
			return layout{}, refusal(r, o.Objection)
		}
		if l.channels = max(min(l.channels, o.Channels), 1); o.PCIe {
			l.oneStep = t.OneStepOverPCIe
		}
	}
	// Slots start on cache lines, where they are large enough.
	const line = 128
	if l.slot = max(t.Staging/l.slots()&^(ptx.Vector-1), ptx.Vector); l.slot > line {
		l.slot &^= line - 1
	}
	return l, nil
}
