package store_test

import (
	"testing"

	"lccl/store"
	"lccl/store/storetest"
)

func TestMemoryConforms(t *testing.T) {
	storetest.Run(t, func(*testing.T) func() store.Store {
		s := store.NewMemory()
		return func() store.Store { return s }
	})
}

func TestPrefixConforms(t *testing.T) {
	storetest.Run(t, func(*testing.T) func() store.Store {
		s := store.NewMemory()
		return func() store.Store { return store.WithPrefix("job/", s) }
	})
}

func TestFileConforms(t *testing.T) {
	storetest.Run(t, func(t *testing.T) func() store.Store {
		url := "file://" + t.TempDir() + "/store"
		return func() store.Store { return store.MustOpen(t, url, 0) }
	})
}

func TestTCPConforms(t *testing.T) {
	for name, first := range map[string]int{"WithRank0": 0, "WithoutRank0": 1} {
		t.Run(name, func(t *testing.T) {
			storetest.Run(t, func(t *testing.T) func() store.Store {
				url := "tcp://" + store.FreeAddress(t, "127.0.0.1")
				store.MustOpen(t, url, 0)
				rank := first - 1
				return func() store.Store {
					rank++
					return store.MustOpen(t, url, rank)
				}
			})
		})
	}
}

func TestRedisConforms(t *testing.T) {
	address, _ := store.StartRedis(t)
	storetest.Run(t, func(t *testing.T) func() store.Store {
		return func() store.Store { return store.MustOpen(t, "redis://"+address+"?namespace="+t.Name(), 0) }
	})
}

// One server is enough for all the subtests, and starting one takes seconds.
func TestTorchrunsStore(t *testing.T) {
	address, kill := store.StartTorchStore(t)
	storetest.Run(t, func(t *testing.T) func() store.Store {
		return func() store.Store { return store.MustOpenFromEnv(t, store.TorchrunEnv(address, t.Name()), 0) }
	}, storetest.MaxValueSize(8<<20))
	t.Run("FromStartToEnd", func(t *testing.T) { store.UseTorchStoreToItsEnd(t, address, kill) })
}
