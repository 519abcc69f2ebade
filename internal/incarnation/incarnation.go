// Package incarnation names this life of the process, and passes on the news that others have died,
// so that a death which one group sees fails all that have the same member. Any goroutine may call it.
package incarnation

import (
	"crypto/rand"
	"encoding/binary"
	"maps"
	"slices"
	"sync"

	"lccl/backends"
	"lccl/internal/ranks"
)

// Self returns this process's incarnation, which is random and never zero.
var Self = sync.OnceValue(func() backends.Incarnation {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return backends.Incarnation(binary.BigEndian.Uint64(b[:]) | 1)
})

var (
	mu       sync.Mutex
	dead     []backends.Incarnation
	watchers = map[*func(...backends.Incarnation)]bool{}
)

// Watch calls hear with those that have been declared dead, now and at each later [Declare].
// A call may still be running after stop.
func Watch(hear func(dead ...backends.Incarnation)) (stop func()) {
	mu.Lock()
	watchers[&hear] = true
	known := slices.Clone(dead)
	mu.Unlock()
	hear(known...)
	return func() {
		mu.Lock()
		defer mu.Unlock()
		delete(watchers, &hear)
	}
}

// Declare tells every watcher that some processes have died. Later watchers hear of all but [Self].
func Declare(died ...backends.Incarnation) {
	mu.Lock()
	for _, i := range died {
		if i != Self() && !slices.Contains(dead, i) {
			dead = append(dead, i)
		}
	}
	all := slices.Collect(maps.Keys(watchers))
	mu.Unlock()
	// All at once, because in some backends one abort waits for another.
	var telling sync.WaitGroup
	for _, hear := range all {
		telling.Go(func() { (*hear)(died...) })
	}
	telling.Wait()
}

// Loss returns the fault that names the dead among members by their positions there, or nil if there are none.
func Loss(members, dead []backends.Incarnation) error {
	var lost []int
	for rank, i := range members {
		if slices.Contains(dead, i) {
			lost = append(lost, rank)
		}
	}
	if lost == nil {
		return nil
	}
	return backends.Faultf(backends.ErrPeerLost, lost, "%s died", ranks.List(lost))
}
