package queue

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAGoroutineNeverTakesAnothersPlace(t *testing.T) {
	var (
		running sync.WaitGroup
		stopped atomic.Bool
		taken   atomic.Int32
	)
	for range 8 {
		running.Go(func() {
			for !stopped.Load() {
				if currentPlace() != nil {
					taken.Add(1)
				}
			}
		})
	}
	var callbacks sync.WaitGroup
	for range 4 {
		callbacks.Go(func() {
			for range 5 {
				p := new(Place)
				p.Enter()
				runtime.Gosched()
				p.Leave()
				runtime.Gosched()
			}
		})
	}
	callbacks.Wait()
	stopped.Store(true)
	running.Wait()
	assert.Zero(t, taken.Load())
}
