package gpu

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A gate holds a stream back after an operation, until the hosts have found that its outputs are right.
// If the communicator fails before the stream has passed it, the gate overwrites them: see [fillsOf].
//
// Its kernel waits on pinned memory, so opening or failing it takes no call of the driver, which may block.
type gate struct {
	word  *word // nil if the communicator had failed by then
	value uint64
	// isOpen is guarded by the mu of its gates.
	isOpen bool
}

// A word counts how often it has opened a gate. A kernel waits until the count has reached its own,
// so the word can serve the next gate at once, even if that kernel has yet to look.
type word struct {
	*wordMemory
	address cuda.Pointer
}

type wordMemory struct {
	count atomic.Uint64
	// reached is set by a kernel that is asked to. Such a gate is opened only after that.
	reached atomic.Uint64
}

// isReached reports whether the stream has ended the operation. It is called only until the gate is opened.
func (g *gate) isReached() bool { return g.word != nil && g.word.reached.Load() != 0 }

// gates has the words of a communicator's gates.
type gates struct {
	mu        sync.Mutex
	pages     []cuda.Pinned
	all, idle []*word
	failed    bool
}

// reserve makes sure that there is an idle word. It needs a current context.
func (p *gates) reserve() error {
	p.mu.Lock()
	enough := len(p.idle) > 0 || p.failed
	p.mu.Unlock()
	if enough {
		return nil
	}
	page, records, err := pinRecords(int(unsafe.Sizeof(wordMemory{})))
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pages = append(p.pages, page)
	for _, r := range records {
		w := &word{(*wordMemory)(unsafe.Pointer(&r.Bytes[0])), r.Pointer}
		p.all, p.idle = append(p.all, w), append(p.idle, w)
	}
	return nil
}

// take returns a gate that is shut. It needs a current context.
func (p *gates) take() (*gate, error) {
	p.mu.Lock()
	for !p.failed && len(p.idle) == 0 {
		p.mu.Unlock()
		if err := p.reserve(); err != nil {
			return nil, err
		}
		p.mu.Lock()
	}
	defer p.mu.Unlock()
	if p.failed {
		return &gate{}, nil
	}
	w := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	w.reached.Store(0)
	return &gate{word: w, value: w.count.Load() + 1}, nil
}

// argument returns g for its kernel, which is to say when it is reached if reports is set.
func (p *gates) argument(g *gate, reports bool) (a ptx.Gate) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failed { // the memory may be about to go
		return a
	}
	if a.Word, a.Value = g.word.address, g.value; reports {
		a.Reached = a.Word.Add(int(unsafe.Offsetof(wordMemory{}.reached)))
	}
	return a
}

// open may be called more than once, and before the kernel is launched.
func (p *gates) open(g *gate) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !g.isOpen && !p.failed {
		g.word.count.Add(1)
		p.idle = append(p.idle, g.word)
	}
	g.isOpen = true
}

// fail makes every gate that a stream has yet to pass, open or not, overwrite its outputs and let the stream go on.
func (p *gates) fail() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.all {
		w.count.Store(ptx.Failed)
	}
	p.all, p.idle, p.failed = nil, nil, true
}

// retire returns the memory to free once the streams have passed the gates.
func (p *gates) retire() (pages []cuda.Pinned) {
	p.fail()
	p.mu.Lock()
	defer p.mu.Unlock()
	pages, p.pages = p.pages, nil
	return pages
}
