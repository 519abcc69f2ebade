package processgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"lccl/backends"
	"lccl/internal/queue"
)

// A device is a group's share of one GPU, whose operations have their own order and numbers.
type device struct {
	ordinal int
	label   string // the same on all ranks, whose ordinals may differ
	comm    backends.DeviceCommunicator
	queue   *queue.Queue
}

// onDevice returns g's share of a GPU. It waits for no rank.
func (g *Group) onDevice(ordinal int) (*device, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if at := slices.IndexFunc(g.devices, func(d *device) bool { return d.ordinal == ordinal }); at >= 0 {
		return g.devices[at], nil
	}
	if err := g.queue.Refusal(); err != nil {
		return nil, err
	}
	if g.cudaBackend == nil {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "this program was built without cgo, which GPUs need")
	}
	label := "cuda"
	if len(g.devices) > 0 {
		label = fmt.Sprint(label, len(g.devices)+1)
	}
	comm, err := g.cudaBackend.Attach(g.comm, label, backends.Config{Getenv: g.getenv, Device: ordinal, NCCL: g.nccl})
	if err != nil {
		return nil, err
	}
	return g.adoptDevice(ordinal, label, comm), nil
}

// adoptDevice is for a caller that holds mu, or is alone in having g.
func (g *Group) adoptDevice(ordinal int, label string, comm backends.DeviceCommunicator) *device {
	d := &device{ordinal, label, comm, g.queue.AddDevice(comm, label)}
	g.devices = append(g.devices, d)
	return d
}

func (g *Group) attachedDevices() []*device {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.devices
}

// ConnectDevice connects the ranks' GPUs now, and not at their first operation. All ranks call it.
func (g *Group) ConnectDevice(ctx context.Context, ordinal int) error {
	d, err := g.onDevice(ordinal)
	if err != nil {
		return g.opError("connect", err)
	}
	err = d.queue.Holding(func() error {
		ctx, cancel := context.WithTimeout(ctx, g.Timeout())
		defer cancel()
		if err := d.comm.Connect(ctx); err != nil {
			return d.queue.Fail(err)
		}
		return nil
	})
	if err != nil {
		return g.queue.Told(withCause(ctx, d.queue.Describe("connect", 0, err)))
	}
	return nil
}

// DescribeDevice says which backend serves a GPU, and how, such as "nccl 2.28.9".
// The first word is "lccl", "nccl" or "nvshmem", or "unconnected".
func (g *Group) DescribeDevice(ordinal int) string {
	for _, d := range g.attachedDevices() {
		if d.ordinal == ordinal {
			return d.comm.String()
		}
	}
	return "unconnected"
}

// connectedDevice returns g's first device, if all ranks have connected that.
func (g *Group) connectedDevice() *device {
	if devices := g.attachedDevices(); len(devices) > 0 && devices[0].comm.Connected() {
		return devices[0]
	}
	return nil
}

// keepsNCCL reports whether a group that is split or shrunk from g with o has g's options for NCCL, and so can take over its GPU.
func (g *Group) keepsNCCL(o Options) bool { return len(o.NCCL) == 0 || maps.Equal(o.NCCL, g.nccl) }

// split gives child, which is nil for NoColor, its share of the device.
func (d *device) split(ctx context.Context, child *Group, color int) error {
	var host backends.Communicator
	if child != nil {
		host = child.comm
	}
	return d.queue.WhenIdle(func() error {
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
		if comm, err := d.comm.Shrunk(child.comm, oldRanks); err == nil {
			child.adoptDevice(d.ordinal, d.label, comm)
		}
	}
}

// closeDevices is for a group that has refused further work, and so gets no more devices.
func (g *Group) closeDevices() (err error) {
	for _, d := range g.attachedDevices() {
		d.queue.Stop(cmp.Or(g.comm.Err(), backends.ErrClosed)) // one that came as g was failing has not failed yet
		err = errors.Join(err, d.comm.Close())
	}
	return err
}
