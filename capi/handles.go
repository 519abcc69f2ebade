package main

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"lccl/internal/queue"
	"lccl/processgroup"
	"lccl/store"
)

// lastHandle is shared by all tables, so a handle of one type is never valid as another.
var lastHandle atomic.Uint64

// A table gives Go values the integer names by which C knows them.
type table[T any] struct {
	kind   string
	mu     sync.RWMutex
	values map[uint64]T
	// recent spares most lookups the lock. A place is written only under it.
	recent [64]atomic.Pointer[entry[T]]
}

type entry[T any] struct {
	handle uint64
	value  T
}

func (t *table[T]) place(handle uint64) *atomic.Pointer[entry[T]] {
	return &t.recent[handle%uint64(len(t.recent))]
}

var (
	stores  = table[store.Client]{kind: "store"}
	groups  = table[*processgroup.Group]{kind: "group"}
	works   = table[*queue.Task]{kind: "work"}
	windows = table[*processgroup.Window]{kind: "window"}
	places  = table[*reservation]{kind: "place"}
	pauses  = table[func()]{kind: "pause"}
)

func (t *table[T]) add(value T) uint64 {
	handle := lastHandle.Add(1)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = map[uint64]T{}
	}
	t.values[handle] = value
	t.place(handle).Store(&entry[T]{handle, value})
	return handle
}

// peek is get without the lock. It may miss a handle that is valid.
func (t *table[T]) peek(handle uint64) (value T, found bool) {
	if e := t.place(handle).Load(); e != nil && e.handle == handle {
		return e.value, true
	}
	return value, false
}

func (t *table[T]) get(handle uint64) (T, error) {
	if value, found := t.peek(handle); found {
		return value, nil
	}
	t.mu.RLock()
	value, ok := t.values[handle]
	t.mu.RUnlock()
	if !ok {
		return value, t.unknown(handle)
	}
	return value, nil
}

func (t *table[T]) remove(handle uint64) (T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	value, ok := t.values[handle]
	if !ok {
		return value, t.unknown(handle)
	}
	delete(t.values, handle)
	if e := t.place(handle).Load(); e != nil && e.handle == handle {
		t.place(handle).Store(nil)
	}
	return value, nil
}

func (t *table[T]) all() []T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.values))
}

func (t *table[T]) unknown(handle uint64) error {
	return fmt.Errorf("%w: %d is not a %s, or has been released", errHandle, handle, t.kind)
}
