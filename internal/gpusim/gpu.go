package gpusim

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"lccl/internal/cuda"
	"lccl/internal/nvml"
)

// A GPU is a test's use of a device, simulated or real. What it makes lasts until the test ends.
//
// Its methods may be called from any goroutine, and wait for no stream that they are not
// given. A failure of the driver fails the test, but does not stop it.
type GPU struct {
	*cuda.Device
	t   testing.TB
	own cuda.Stream
}

// Use returns the device of a rank: its own while there are enough, and otherwise one that it shares.
func Use(t testing.TB, rank int) *GPU {
	t.Helper()
	Load(t)
	count, err := cuda.Count()
	if err != nil {
		t.Fatal(err)
	}
	device, err := cuda.Open(rank % count)
	if err != nil {
		t.Fatal(err)
	}
	g := &GPU{Device: device, t: t}
	g.own = g.NewStream()
	return g
}

// FullyLinked reports whether a GPU can add to a word in any other's memory, which needs NVLink.
func FullyLinked() bool {
	if !Real() {
		return true
	}
	for i, gpu := range nvml.Describe().GPUs {
		for j, link := range gpu.Links {
			if i != j && link != nil && !link.NVLink {
				return false
			}
		}
	}
	return true
}

// Must runs f with the device's context current.
func (g *GPU) Must(f func() error) {
	g.t.Helper()
	if err := g.Do(f); err != nil {
		g.t.Errorf("GPU %d: %v", g.Ordinal, err)
	}
}

// NewStream returns a stream that is ordered with no other.
func (g *GPU) NewStream() (s cuda.Stream) {
	g.Must(func() (err error) {
		s, err = cuda.NewStream()
		return err
	})
	g.t.Cleanup(func() { g.Must(s.Destroy) })
	return s
}

// Alloc returns size bytes, at least one, that any stream may use. They cannot be exported.
func (g *GPU) Alloc(size int) (p cuda.Pointer) {
	g.Must(func() (err error) {
		p, err = g.own.Alloc(max(size, 1))
		return errors.Join(err, g.own.Synchronize())
	})
	g.t.Cleanup(func() {
		// A test that has failed may have left work that uses the memory.
		if !g.t.Failed() {
			g.Must(func() error { return g.own.Free(p) })
		}
	})
	return p
}

// Upload returns new memory that holds data.
func (g *GPU) Upload(data []byte) cuda.Pointer {
	p := g.Alloc(len(data))
	g.Write(p, data)
	return p
}

// Write copies data to the device, and waits for that.
func (g *GPU) Write(to cuda.Pointer, data []byte) {
	g.transfer(data, func(host cuda.Pointer) error { return g.own.Copy(to, host, len(data)) })
}

// Read returns what the device's memory holds now.
func (g *GPU) Read(from cuda.Pointer, size int) []byte {
	data := make([]byte, size)
	g.transfer(data, func(host cuda.Pointer) error { return g.own.Copy(host, from, size) })
	return data
}

func (g *GPU) transfer(data []byte, start func(host cuda.Pointer) error) {
	if len(data) == 0 {
		return
	}
	var pinner runtime.Pinner
	pinner.Pin(&data[0])
	defer pinner.Unpin()
	g.Must(func() error {
		return errors.Join(start(cuda.Pointer(uintptr(unsafe.Pointer(&data[0])))), g.own.Synchronize())
	})
}

// flags are the words that held streams wait for. They are never freed, which would wait for the device.
var flags struct {
	sync.Mutex
	unused cuda.Pinned
	pages  atomic.Int32
}

// Hold holds back the stream's later work until release is called, or the test ends.
func (g *GPU) Hold(s cuda.Stream) (release func()) {
	word := new(uint32)
	g.Must(func() (err error) {
		flags.Lock()
		defer flags.Unlock()
		if len(flags.unused.Bytes) == 0 {
			if flags.unused, err = cuda.AllocPinned(4096); err != nil {
				return err
			}
			flags.pages.Add(1)
		}
		flag := flags.unused
		flags.unused = cuda.Pinned{Bytes: flag.Bytes[4:], Pointer: flag.Pointer.Add(4)}
		word = (*uint32)(unsafe.Pointer(&flag.Bytes[0]))
		return s.WaitValue(flag.Pointer, 1)
	})
	release = func() { atomic.StoreUint32(word, 1) }
	g.t.Cleanup(release)
	return release
}
