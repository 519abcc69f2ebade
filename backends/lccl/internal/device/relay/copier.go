package relay

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"lccl/backends/internal/gpu"
	"lccl/backends/internal/housekeeping"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A move is one copy of a command, in the layout that the kernel reads.
type move struct {
	to, from cuda.Pointer
	size     int
}

// A copier has the device run commands. Each has a ticket, one more than the last, for which
// every block of the kernel does three things:
//
//	wait until ordered has reached the ticket
//	make its share of the copies on the ticket's form
//	set its word of done to the ticket
//
// Operations run one after another, so all of done has reached a ticket only if all the commands
// up to it have ended. Once stop is set, the kernels skip their commands, and touch no tensor.
type copier struct {
	device  *cuda.Device
	kernels *ptx.Kernels
	// failure is the engine's. It is set before dismiss is called.
	failure func() error

	// All the rest of the pinned memory is cut from memory. The device writes done and the
	// outbound areas, and the host the others. Either may set stop.
	memory                       cuda.Pinned
	ordered, done, stop, release cuda.Pinned
	forms                        cuda.Pinned // a ring of them
	outbound, inbound            [depth]cuda.Pinned

	next uint64 // the ticket that the proxy orders next

	// mu keeps the proxy from setting ordered back after dismiss, and tickets from being given out.
	mu       sync.Mutex
	reserved uint64 // the last ticket given out
}

const (
	// line keeps apart what different parties write, in the caches of both.
	line     = 128
	wordSize = 8
	// A form is a count, in one word, and then that many moves.
	moveSize = int(unsafe.Sizeof(move{}))
)

// newCopier returns a copier whose areas have area bytes, and whose commands have at most so many moves.
func newCopier(s *gpu.Setup, area, moves int, lastTicket uint64, failure func() error) (c *copier, err error) {
	c = &copier{device: s.Device, kernels: s.Kernels, failure: failure, next: lastTicket + 1, reserved: lastTicket}
	inLines := func(size int) int { return (size + line - 1) &^ (line - 1) }
	forms, done := ring*inLines(wordSize+moves*moveSize), c.kernels.CommandBlocks()*wordSize
	if c.memory, err = cuda.AllocPinned(2*depth*inLines(area) + forms + inLines(done) + 3*line); err != nil {
		return nil, err
	}
	used := 0
	cut := func(size int) cuda.Pinned {
		used += inLines(size)
		return c.memory.Section(used-inLines(size), size)
	}
	for i := range depth {
		c.outbound[i], c.inbound[i] = cut(area), cut(area)
	}
	c.forms, c.done, c.ordered, c.stop, c.release = cut(forms), cut(done), cut(line), cut(line), cut(line)
	word(c.ordered, 0).Store(lastTicket)
	for block := range done / wordSize {
		word(c.done, block).Store(lastTicket)
	}
	return c, nil
}

// word returns one of p's. Its low half, which is all that a stream's wait and a stop flag are, comes first.
func word(p cuda.Pinned, index int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&p.Bytes[wordSize*index]))
}

func (c *copier) formSize() int { return len(c.forms.Bytes) / ring }

// reserve gives out count tickets, and returns the first.
func (c *copier) reserve(count int) (first uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.failure(); err != nil {
		return 0, err
	}
	first = c.reserved + 1
	c.reserved += uint64(count)
	return first, nil
}

// enqueue puts count commands on s. The stream itself waits for a kernel's first, which keeps no
// processor busy, and lets another process have the GPU. For the others the kernel spins.
func (c *copier) enqueue(s cuda.Stream, first uint64, count int, timeout time.Duration) error {
	commands := ptx.Commands{
		Ordered: c.ordered.Pointer, Done: c.done.Pointer, Stop: c.stop.Pointer, Timeout: timeout,
		Forms: c.forms.Pointer, FormSize: c.formSize(), Ring: ring, Release: c.release.Pointer,
	}
	end, each := first+uint64(count), uint64((count+maxLaunches-1)/maxLaunches)
	for commands.First = first; commands.First < end; commands.First += each {
		commands.Count = min(each, end-commands.First)
		if err := s.WaitValue(c.ordered.Pointer, uint32(commands.First)); err != nil {
			return err
		}
		if err := c.kernels.Commands(s, commands); err != nil {
			return err
		}
	}
	return nil
}

// nextTicket, order, isDone and await are the proxy's.
func (c *copier) nextTicket() uint64 { return c.next }

// order fills in the next command and lets it go. Its moves run in any order.
func (c *copier) order(moves ...move) error {
	ticket := c.next
	if err := c.await(max(ticket, ring) - ring); err != nil { // the form's last command
		return err
	}
	form := c.forms.Section(int(ticket%ring)*c.formSize(), c.formSize())
	list := unsafe.Slice((*move)(unsafe.Pointer(&form.Bytes[wordSize])), (len(form.Bytes)-wordSize)/moveSize)
	count := 0
	for _, m := range moves {
		if m.size > 0 && m.to != m.from {
			list[count] = m
			count++
		}
	}
	word(form, 0).Store(uint64(count))

	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.failure(); err != nil {
		return err
	}
	word(c.ordered, 0).Store(ticket)
	c.next++
	return nil
}

func (c *copier) isDone(ticket uint64) bool {
	for block := range len(c.done.Bytes) / wordSize {
		if word(c.done, block).Load() < ticket {
			return false
		}
	}
	return !c.isStopped() // last, since commands that were skipped are done too
}

func (c *copier) isStopped() bool { return word(c.stop, 0).Load() != 0 }

// await waits until a command has made its copies.
func (c *copier) await(ticket uint64) error {
	for idle := (backoff{}); !c.isDone(ticket); idle.pause() {
		if err := c.failure(); err != nil {
			return err
		}
	}
	return nil
}

// dismiss lets every command go that has a ticket, even one that is not yet on its stream,
// to be skipped: a stream that is late may come to it when the tensors have been freed.
func (c *copier) dismiss() {
	c.mu.Lock()
	defer c.mu.Unlock()
	word(c.stop, 0).Store(1)
	word(c.release, 0).Store(1)
	word(c.ordered, 0).Store(c.reserved)
}

// close follows dismiss.
func (c *copier) close(ctx context.Context) {
	housekeeping.Dispose(ctx, c.device, func() { _ = c.memory.Free() }) // it fails only once the context has
}
