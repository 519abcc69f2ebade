package gpu

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends"
	"lccl/internal/bug"
	"lccl/internal/cuda"
	"lccl/internal/nvml"
	"lccl/internal/setting"
	"lccl/internal/tags"
)

// A communicator is one rank's device. Its failure is kept, and reaches the other ranks, by its host.
type communicator struct {
	policy
	host       Host
	ownsHost   bool
	label      string // tells it from the others of its host
	config     backends.Config
	device     *cuda.Device
	xids       *nvml.Watch
	release    func() // a [Keeper]'s
	checkFirst bool   // LCCL_CHECK_FIRST
	// A message is announced under the first of these by its sender, and under the second by its receiver.
	sendTag, recvTag int
	marks            marks
	latches          latches
	failureCallbacks failureCallbacks
	replays          replays

	// life ends when the engines are aborted or closed.
	life       context.Context
	end        context.CancelCauseFunc
	connecting sync.WaitGroup
	background sync.WaitGroup
	aborting   sync.Once
	closing    sync.Once
	unfinished atomic.Int64 // executions

	mu          sync.Mutex
	links       map[int]*link // by peer, or allRanks
	predecessor *Predecessor
	windows     int // how many have been asked for
	aborted     error
	closed      atomic.Pointer[error]
}

func (p policy) attach(host backends.Communicator, label string, config backends.Config) (*communicator, error) {
	own, ok := host.(Host)
	if !ok {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "GPU memory needs lccl's own engine as the host's backend")
	}
	if config.Getenv == nil {
		config.Getenv = os.Getenv
	}
	settings, err := setting.ReadGPU(config.Getenv)
	if err != nil {
		return nil, err
	}
	device, err := cuda.Open(config.Device)
	if err != nil {
		return nil, err
	}
	c := &communicator{
		policy: p, host: own, label: label, config: config, device: device, checkFirst: settings.CheckFirst,
		sendTag: tags.Own("device send", label), recvTag: tags.Own("device recv", label), links: map[int]*link{},
	}
	if keeper, ok := p.first.(Keeper); ok {
		c.release = keeper.Keep()
	}
	c.replays.comm = c
	c.xids = nvml.NewWatch(device.UUID)
	c.life, c.end = context.WithCancelCause(context.Background())
	return c, nil
}

func (c *communicator) Rank() int { return c.host.Rank() }
func (c *communicator) Size() int { return c.host.Size() }

func (c *communicator) String() string {
	if s := c.settled(allRanks); s != nil {
		return s.description
	}
	for peer := range c.Size() {
		if s := c.settled(peer); s != nil {
			return fmt.Sprintf("%s, with rank %d", s.description, peer)
		}
	}
	return "unconnected"
}

// inBackground runs f on a goroutine for which Close waits, unless that has begun.
func (c *communicator) inBackground(f func()) (started bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if started = c.closed.Load() == nil; started {
		c.background.Go(f)
	}
	return started
}

// closeTime is how long the engines may wait for the other ranks to close theirs.
const closeTime = time.Second

// link returns the link with a peer, or with allRanks. The caller holds mu.
func (c *communicator) link(key int) *link {
	if _, whole := c.first.(AllOrNone); whole {
		key = allRanks
	}
	l := c.links[key]
	if l == nil {
		l = &link{key: key, members: []int{min(key, c.Rank()), max(key, c.Rank())}}
		if key == allRanks {
			l.members = everyone(c.host)
		}
		c.links[key] = l
	}
	return l
}

// settled returns a link's first slot, if that has connected.
func (c *communicator) settled(key int) *slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.links[key]; l != nil && l.slots[0].isConnected() {
		return l.slots[0]
	}
	return nil
}

// useEngine calls f with the engine of s, and the device's context current.
func (c *communicator) useEngine(s *slot, f func(Engine) error) error {
	return bug.Guard(func() error { return c.device.Do(func() error { return s.use(f) }) })
}

func (c *communicator) closeEngine(ctx context.Context, engine Engine) {
	if engine != nil {
		_ = bug.Guard(func() error { // there is no one left to tell
			return c.device.Do(func() error {
				engine.Close(ctx)
				return nil
			})
		})
	}
}
