package gpu

import (
	"maps"
	"slices"
	"sync"
)

// failureCallbacks has the [backends.Launch.Failing] of each operation that a failure would spoil.
type failureCallbacks struct {
	mu   sync.Mutex
	last uint64
	set  map[uint64]func(cause error)
}

// add returns the id under which failing, which may be nil, is kept.
func (a *failureCallbacks) add(failing func(cause error)) (id uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.set == nil {
		a.set = map[uint64]func(error){}
	}
	a.last++
	a.set[a.last] = failing
	return a.last
}

func (a *failureCallbacks) remove(id uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.set, id)
}

// call runs them all, the oldest first.
func (a *failureCallbacks) call(cause error) {
	a.mu.Lock()
	set := maps.Clone(a.set)
	a.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(set)) {
		if failing := set[id]; failing != nil {
			failing(cause)
		}
	}
}
