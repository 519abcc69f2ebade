// Package ptx launches lccl's own GPU kernels, whose source is in the folder cuda.
//
// A launcher is called within [cuda.Device.Do], and returns once its kernel is on the stream.
// Its argument has the layout of the kernel's, and all addresses in it are the device's.
//
// A Stop is the address of a uint32 in [cuda.Pinned] memory. A kernel that finds it
// nonzero at its start writes nothing, and one that is waiting soon gives up.
//
// A Release is the address of a uint64 there, or 0. A kernel that has failed keeps its stream until that
// is nonzero, however long it takes. So the host can report the failure before the program reads any output.
package ptx

import (
	"context"
	_ "embed"
	"sync"

	"lccl/backends"
	"lccl/internal/cuda"
)

//go:generate go test -run TestPTXIsCurrent -update

//go:embed kernels.ptx
var text string

const (
	oldestCapability = 70
	maxThreads       = 512
)

// Kernels are those of one device. They may be launched from any goroutine.
type Kernels struct {
	reduceBytes, reduceWords, copy, commands, signal, wait, tally, stamp, checksum, latch, collective cuda.Kernel

	processors, threads int
}

var loaders sync.Map // of a *cuda.Device, its func() (*Kernels, error)

// Load returns the device's kernels, or [backends.ErrUnsupported] if it is too old for them.
// The first call for a device compiles them, and may wait for all the device's work.
func Load(device *cuda.Device) (*Kernels, error) {
	loader, _ := loaders.LoadOrStore(device, sync.OnceValues(func() (*Kernels, error) { return load(device) }))
	kernels, err := loader.(func() (*Kernels, error))()
	if err != nil {
		loaders.Delete(device) // the device may have been out of memory
	}
	return kernels, err
}

// LoadWithin is [Load], but waits only until ctx ends.
func LoadWithin(ctx context.Context, device *cuda.Device) (*Kernels, error) {
	var (
		kernels *Kernels
		err     error
	)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		kernels, err = Load(device)
	}()
	select {
	case <-ended:
		return kernels, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func load(device *cuda.Device) (*Kernels, error) {
	if device.Capability < oldestCapability {
		return nil, backends.Faultf(backends.ErrUnsupported, nil, "lccl's kernels need compute capability %.1f, and %s has %.1f",
			oldestCapability/10.0, device.Name, float64(device.Capability)/10)
	}
	k := &Kernels{processors: device.Processors, threads: min(device.MaxThreads, maxThreads)}
	err := device.Do(func() error {
		module, err := cuda.Load(text)
		for name, kernel := range map[string]*cuda.Kernel{
			"lccl_reduce_bytes": &k.reduceBytes, "lccl_reduce_words": &k.reduceWords, "lccl_copy": &k.copy,
			"lccl_commands": &k.commands, "lccl_signal": &k.signal, "lccl_wait": &k.wait, "lccl_collective": &k.collective,
			"lccl_tally": &k.tally, "lccl_stamp": &k.stamp, "lccl_checksum": &k.checksum, "lccl_latch": &k.latch,
		} {
			if err == nil {
				*kernel, err = module.Kernel(name)
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return k, nil
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, format, args...)
}
