package gpu

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"
	"unsafe"

	"lccl/backends"
	"lccl/backends/internal/housekeeping"
	"lccl/backends/internal/ptx"
	"lccl/internal/cuda"
)

// replays has a communicator's graphs, for as long as the program keeps them. Its watcher stands in
// for the executions that a replay lacks: it finds failures, and tells the program of them.
type replays struct {
	comm     *communicator
	progress progress
	watcher  sync.WaitGroup

	mu      sync.Mutex
	quit    chan struct{} // nil unless the watcher is running
	graphs  map[graphKey]*graph
	counts  map[int]*messageCounts // by the key of their link
	retired uint64                 // the steps of the graphs that are gone
	pages   []cuda.Pinned
	idle    []cuda.Pinned // cut from pages, for a graph each
	failure error
	closed  bool
	logged  bool
}

type graphKey struct {
	capture uint64
	link    int
}

// hasCollective reports whether a collective has entered the graph of a capture.
func (r *replays) hasCollective(capture cuda.Capture) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.graphs[graphKey{capture.ID, allRanks}]
	return s != nil && s.ops[len(s.ops)-1].upTo > 0
}

// takeMemory returns zeros for a graph, or for the counts of messages.
func (r *replays) takeMemory() (cuda.Pinned, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.idle) == 0 {
		r.mu.Unlock()
		page, records, err := pinRecords(int(unsafe.Sizeof(counters{})))
		r.mu.Lock()
		if err != nil {
			return cuda.Pinned{}, err
		}
		r.pages, r.idle = append(r.pages, page), append(r.idle, records...)
	}
	memory := r.idle[len(r.idle)-1]
	r.idle = r.idle[:len(r.idle)-1]
	clear(memory.Bytes)
	return memory, nil
}

// messageCounts has the counts from which a link's messages get their stamps. The two ends of a
// message may be in graphs that are cut differently, so these belong to no graph.
type messageCounts struct {
	// updated makes graphs on different streams count in the order of their launches, in which their messages match.
	updated cuda.Event
	// byPeer has a record with the count of receives, and then that of sends. The operation whose turn it is owns it.
	byPeer map[int]cuda.Pinned
}

// messageCountsOf needs a current context.
func (r *replays) messageCountsOf(l *link) (*messageCounts, error) {
	r.mu.Lock()
	counts := r.counts[l.key]
	r.mu.Unlock()
	if counts != nil {
		return counts, nil
	}
	updated, err := cuda.NewEvent()
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.counts == nil {
		r.counts = map[int]*messageCounts{}
	}
	r.counts[l.key] = &messageCounts{updated, map[int]cuda.Pinned{}}
	return r.counts[l.key], nil
}

func (m *messageCounts) of(r *replays, peer int, isSend bool) (_ cuda.Pointer, err error) {
	record, known := m.byPeer[peer]
	if !known {
		if record, err = r.takeMemory(); err != nil {
			return 0, err
		}
		m.byPeer[peer] = record
	}
	if isSend {
		return record.Pointer.Add(backends.Uint64.Size()), nil
	}
	return record.Pointer, nil
}

// compared notes that the ranks agree on one of a graph's operations.
func (r *replays) compared(s *graph) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.uncompared--; s.uncompared == 0 && r.failure == nil && !r.closed {
		s.words().allowed.Store(anyNumber)
	}
}

// sweep drops the graphs that the program has destroyed. The caller holds mu.
func (r *replays) sweep() {
	for key, s := range r.graphs {
		if s.uncompared == 0 && s.lifetime.Ended() {
			r.retired += s.steps()
			r.comm.marks.release(s.tail)
			s.lifetime.Close()
			r.idle = append(r.idle, s.memory)
			delete(r.graphs, key)
		}
	}
}

// spoil is the replays' callback: it is called before a failure's abort lets any stream go.
// It may be called again. The program hears of the failure only if a replay is under way, or once one begins.
func (r *replays) spoil(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure == nil {
		r.failure = cause
		for _, s := range r.graphs {
			s.bar()
			_, s.told = s.replaysOf(s.counts())
		}
	}
	for _, s := range r.graphs {
		begun, ended := s.counts()
		if started, _ := s.replaysOf(begun, ended); started > s.told {
			s.told = started
			r.tell(s.opAfter(ended))
		}
		s.words().failed.Store(ptx.Failed) // first, for the latches of a replay that is let go
		s.words().allowed.Store(begun)
	}
}

// tell is for a caller that holds mu.
func (r *replays) tell(op *capturedOp) {
	if !r.logged {
		r.logged = true
		slog.Error("lccl: the replay of a CUDA graph has failed", "rank", r.comm.Rank(), "operation", op.kind, "cause", r.failure)
	}
	if op.failing != nil {
		op.failing(fmt.Errorf("%w: %w", backends.ErrInReplay, r.failure))
	}
}

// leavingTime is how long Close waits for a replay that makes no progress.
const leavingTime = 5 * time.Second

// finish is the start of Close. It lets the replays run that are on streams, and ends the watcher.
// It reports whether a replay is still under way, which then has to be aborted.
func (r *replays) finish() (underWay bool) {
	r.awaitDevice()
	r.mu.Lock()
	r.closed = true
	if r.quit != nil {
		close(r.quit) // the watcher leaves its callback in place, for the abort that may follow
	}
	r.mu.Unlock()
	r.watcher.Wait()

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure != nil {
		return false
	}
	for _, s := range r.graphs {
		underWay = s.bar() || underWay
	}
	if !underWay {
		r.forbid()
	}
	return underWay
}

// awaitDevice waits until the device is idle, since the host cannot know of a replay that has yet to begin.
func (r *replays) awaitDevice() {
	r.mu.Lock()
	r.sweep()
	needless := len(r.graphs) == 0 || r.failure != nil
	r.mu.Unlock()
	if needless {
		return
	}
	ctx, cancel := context.WithCancel(r.comm.life)
	var waiting sync.WaitGroup
	defer waiting.Wait()
	defer cancel()
	waiting.Go(func() {
		housekeeping.Dispose(ctx, r.comm.device, cancel)
	})
	for last := time.Now(); time.Since(last) < leavingTime; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(lookEvery):
		}
		r.mu.Lock()
		for _, s := range r.graphs {
			if s.since.After(last) {
				last = s.since
			}
		}
		r.mu.Unlock()
	}
}

// forbid makes any later replay an error of the device: no one is left to report one in better words. The caller holds mu.
func (r *replays) forbid() {
	for _, s := range r.graphs {
		s.words().stop.Store(1)
		s.words().allowed.Store(0)
	}
}

// close follows finish, and the abort if there is one. The pinned memory stays until the last graph is gone.
func (r *replays) close(ctx context.Context, cause error) {
	r.progress.close(cause)
	r.mu.Lock()
	pages := r.pages
	for _, s := range r.graphs {
		r.comm.marks.release(s.tail)
		if r.failure != nil { // the program knows, and must be able to go on using its device
			s.words().allowed.Store(anyNumber)
		}
	}
	r.mu.Unlock()
	if pages == nil {
		return
	}
	housekeeping.Dispose(ctx, r.comm.device, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forbid()
		go r.freeAfterGraphs(pages, r.graphs, r.counts)
		r.graphs, r.counts = nil, nil
	})
}

// freeAfterGraphs has no deadline: a program may keep a graph for good.
func (r *replays) freeAfterGraphs(pages []cuda.Pinned, graphs map[graphKey]*graph, counts map[int]*messageCounts) {
	for _, s := range graphs {
		s.lifetime.Wait()
		s.lifetime.Close()
	}
	_ = r.comm.device.Do(func() error {
		for _, c := range counts {
			_ = c.updated.Destroy() // it fails only once the context has
		}
		freePages(pages)
		return nil
	})
}
