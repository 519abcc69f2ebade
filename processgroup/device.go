package processgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"lccl/backends"
	"lccl/backends/auto"
	"lccl/internal/setting"
)

// A device makes a Group the part of its parent that serves one GPU. It has its own
// order, numbers and recorder, and no queue. The two fail together.
type device struct {
	parent  *Group
	ordinal int
	label   string // the same on all ranks, whose ordinals may differ
	comm    backends.DeviceCommunicator

	// launching is held from when a collective is numbered until it is on its stream.
	launching sync.Mutex
	// watched has a queue for each watchdog that is running. The group's mu guards it.
	watched map[watchKey][]*task
	logged  sync.Once
}

// deviceSettings are the LCCL_* variables for GPUs.
type deviceSettings struct {
	cudaBackend  backends.DeviceBackend
	blockingWait bool
}

func readDeviceSettings(getenv func(string) string, given backends.DeviceBackend) (deviceSettings, error) {
	s, err := setting.ReadGPU(getenv)
	if given == nil && err == nil {
		given = auto.Named(s.Backend)
	}
	return deviceSettings{given, s.BlockingWait}, err
}

// BlockingWait reports whether LCCL_BLOCKING_WAIT is set. It asks a framework whose
// waits only order streams to wait for the Work instead.
func (g *Group) BlockingWait() bool { return g.blockingWait }

// onDevice returns the part of g that serves a GPU. It waits for no rank.
func (g *Group) onDevice(ordinal int) (*Group, error) {
	g.attaching.Lock()
	defer g.attaching.Unlock()
	g.mu.Lock()
	devices, refusal := g.devices, g.refusal
	g.mu.Unlock()
	if at := slices.IndexFunc(devices, func(d *Group) bool { return d.device.ordinal == ordinal }); at >= 0 {
		return devices[at], nil
	}
	if refusal != nil {
		return nil, refusal
	}
	if g.cudaBackend == nil {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "this program was built without cgo, which GPUs need")
	}
	label := "cuda"
	if len(devices) > 0 {
		label = fmt.Sprint(label, len(devices)+1)
	}
	comm, err := g.cudaBackend.Attach(g.comm, label, backends.Config{Getenv: g.getenv, Device: ordinal})
	if err != nil {
		return nil, err
	}
	return g.adoptDevice(ordinal, label, comm), nil
}

// adoptDevice is for a caller that holds attaching, or is alone in having g.
func (g *Group) adoptDevice(ordinal int, label string, comm backends.DeviceCommunicator) *Group {
	d := &Group{
		name: g.name + ":" + label, rank: g.rank, size: g.size, globalRanks: g.globalRanks,
		traced: g.traced, traceDirectory: g.traceDirectory, roster: g.roster, comm: comm,
		device: &device{parent: g, ordinal: ordinal, label: label, comm: comm, watched: map[watchKey][]*task{}},
	}
	d.changed.L, d.recorder.clock = &d.mu, g.recorder.clock
	if d.traced {
		d.register()
	}
	g.mu.Lock()
	g.devices = append(slices.Clone(g.devices), d)
	g.mu.Unlock()
	return d
}

func (g *Group) deviceGroups() []*Group {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.devices
}

// ConnectDevice connects the ranks' GPUs now, and not at their first operation. All ranks call it.
func (g *Group) ConnectDevice(ctx context.Context, ordinal int) error {
	d, err := g.onDevice(ordinal)
	if err != nil {
		return g.opError("connect", 0, err)
	}
	err = d.holding(func() error {
		ctx, cancel := context.WithTimeout(ctx, g.Timeout())
		defer cancel()
		if err := d.device.comm.Connect(ctx); err != nil {
			return d.fail(err)
		}
		return nil
	})
	if err != nil {
		return g.told(withCause(ctx, d.opError("connect", 0, err)))
	}
	return nil
}

// holding runs f as if it were a pending operation, so that g is not closed under it.
func (g *Group) holding(f func() error) error {
	g.mu.Lock()
	if g.refusal != nil {
		defer g.mu.Unlock()
		return g.refusal
	}
	g.pending++
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.ended()
	}()
	return f()
}

// DescribeDevice says which backend serves a GPU, and how, such as "nccl 2.28.9".
// The first word is "lccl", "nccl" or "nvshmem", or "unconnected".
func (g *Group) DescribeDevice(ordinal int) string {
	for _, d := range g.deviceGroups() {
		if d.device.ordinal == ordinal {
			return d.device.comm.String()
		}
	}
	return "unconnected"
}

// connectedDevice returns g's first device, if all ranks have connected that.
func (g *Group) connectedDevice() *Group {
	if devices := g.deviceGroups(); len(devices) > 0 && devices[0].device.comm.Connected() {
		return devices[0]
	}
	return nil
}

// split gives child, which is nil for NoColor, its share of the device, whose group is own.
func (d *device) split(ctx context.Context, own, child *Group, color int) error {
	d.launching.Lock()
	defer d.launching.Unlock()
	own.drain() // its watchdog keeps each operation to its timeout
	var host backends.Communicator
	if child != nil {
		host = child.comm
	}
	return own.holding(func() error {
		comm, err := d.comm.Split(ctx, host, color)
		if comm != nil {
			child.adoptDevice(d.ordinal, d.label, comm)
		}
		return err
	})
}

// bequeathDevice hands what is left of g's first device to the group of its survivors.
func (g *Group) bequeathDevice(child *Group, oldRanks []int) {
	if d := g.connectedDevice(); d != nil {
		// After an error, the child's first operation on the GPU starts afresh, and says what is wrong.
		if comm, err := d.device.comm.Shrunk(child.comm, oldRanks); err == nil {
			child.adoptDevice(d.device.ordinal, d.device.label, comm)
		}
	}
}

// closeDevices is for a group that has refused further work.
func (g *Group) closeDevices() (err error) {
	g.attaching.Lock()
	defer g.attaching.Unlock()
	for _, d := range g.deviceGroups() {
		_ = d.fail(cmp.Or(g.comm.Err(), backends.ErrClosed)) // for one that came as g was failing
		d.drain()
		d.unregister()
		err = errors.Join(err, d.comm.Close())
	}
	return err
}
