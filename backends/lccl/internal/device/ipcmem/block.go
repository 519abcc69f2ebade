package ipcmem

import (
	"crypto/rand"
	"sync"

	"lccl/internal/cuda"
)

// granule is the unit in which the driver shares memory: a smaller block would bring its neighbors along.
const granule = 2 << 20

// process tells which ranks share this address space, where a handle cannot be opened.
var process = sync.OnceValue(rand.Text)

// A block is memory that a rank of this process has allocated. The last of them to let go of it frees it.
type block struct {
	device  *cuda.Device
	base    cuda.Pointer
	holders int
}

var blocks = struct {
	sync.Mutex
	at map[cuda.Pointer]*block
}{at: map[cuda.Pointer]*block{}}

// newBlock returns a block of at least size bytes, with one holder. The device's context is current.
func newBlock(device *cuda.Device, size int) (*block, error) {
	base, err := cuda.Alloc((max(size, 1) + granule - 1) &^ (granule - 1))
	if err != nil {
		return nil, err
	}
	blocks.Lock()
	defer blocks.Unlock()
	blocks.at[base] = &block{device: device, base: base, holders: 1}
	return blocks.at[base], nil
}

// hold returns the block at base, or nil if it has been freed.
func hold(base cuda.Pointer) *block {
	blocks.Lock()
	defer blocks.Unlock()
	b := blocks.at[base]
	if b != nil {
		b.holders++
	}
	return b
}

// drop may wait for all the work of the block's device.
func (b *block) drop() {
	blocks.Lock()
	b.holders--
	last := b.holders == 0
	if last {
		delete(blocks.at, b.base)
	}
	blocks.Unlock()
	if last {
		_ = b.device.Do(func() error { return cuda.Free(b.base) }) // it fails only once the context has
	}
}
