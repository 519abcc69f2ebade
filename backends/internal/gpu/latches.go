package gpu

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// A latch holds a stream back after an operation, until the hosts have found that its outputs are right.
// If the communicator fails before the stream has passed it, the latch overwrites them: see [fillsOf].
//
// Its kernel waits on pinned memory, so opening or failing it takes no call of the driver, which may block.
type latch struct {
	word  *word // nil if the communicator had failed by then
	value uint64
	// isOpen is guarded by the mu of its latches.
	isOpen bool
}

// A word counts how often it has opened a latch. A kernel waits until the count has reached its own,
// so the word can serve the next latch at once, even if that kernel has yet to look.
type word struct {
	*wordMemory
	address cuda.Pointer
}

type wordMemory struct {
	count atomic.Uint64
	// reached is set by a kernel that is asked to. Such a latch is opened only after that.
	reached atomic.Uint64
}

// isReached reports whether the stream has ended the operation. It is called only until the latch is opened.
func (g *latch) isReached() bool { return g.word != nil && g.word.reached.Load() != 0 }

// napSince pauses in a wait for a kernel's end. The stream stands still while the checker oversleeps, so
// a pause is a small share of the time waited, and is not left to Go's timers, which round up to a millisecond.
func napSince(began time.Time) {
	const share = 64
	nap := unix.NsecToTimespec(int64(min(max(time.Since(began)/share, firstPause), longestPause)))
	_ = unix.Nanosleep(&nap, nil) // an interrupted pause is a short one
}

// latches has the words of a communicator's latches.
type latches struct {
	mu        sync.Mutex
	pages     []cuda.Pinned
	all, idle []*word
	failed    bool
}

// reserve makes sure that there is an idle word. It needs a current context.
func (p *latches) reserve() error {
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

// take returns a latch that is shut. It needs a current context.
func (p *latches) take() (*latch, error) {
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
		return &latch{}, nil
	}
	w := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	w.reached.Store(0)
	return &latch{word: w, value: w.count.Load() + 1}, nil
}

// argument returns g for its kernel, which is to say when it is reached if reports is set.
func (p *latches) argument(g *latch, reports bool) (a ptx.Latch) {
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
func (p *latches) open(g *latch) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !g.isOpen && !p.failed {
		g.word.count.Add(1)
		p.idle = append(p.idle, g.word)
	}
	g.isOpen = true
}

// fail makes every latch that a stream has yet to pass, open or not, overwrite its outputs and let the stream go on.
func (p *latches) fail() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.all {
		w.count.Store(ptx.Failed)
	}
	p.all, p.idle, p.failed = nil, nil, true
}

// retire returns the memory to free once the streams have passed the latches.
func (p *latches) retire() (pages []cuda.Pinned) {
	p.fail()
	p.mu.Lock()
	defer p.mu.Unlock()
	pages, p.pages = p.pages, nil
	return pages
}
