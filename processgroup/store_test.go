package processgroup

import (
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
	"lccl/store/storetest"
)

func (w world) newStores(t *testing.T) []store.Client {
	stores, errs := make([]store.Client, len(w)), make([]error, len(w))
	together(len(w), func(rank int) { stores[rank], errs[rank] = w[rank].NewStore(t.Context()) })
	require.NoError(t, errors.Join(errs...))
	return stores
}

// The conformance suite skips its tests of Append for a store that lacks it.
var _ store.Appender = (*groupStore)(nil)

func TestAGroupsStoreConforms(t *testing.T) {
	storetest.Run(t, func(t *testing.T) func() store.Store {
		stores, opened := newWorld(t, 3).newStores(t), 0
		return func() store.Store {
			opened++
			return stores[opened%len(stores)]
		}
	})
}

func TestAGroupsStoreEndsWithItsGroupOrItsServer(t *testing.T) {
	for class, end := range map[error]func(world, []store.Client){
		backends.ErrAborted:  func(w world, _ []store.Client) { w[0].Abort("") },
		backends.ErrPeerLost: func(_ world, stores []store.Client) { assert.NoError(t, stores[0].Close()) },
	} {
		w := newWorld(t, 3)
		stores := w.newStores(t)
		require.NoError(t, stores[2].Close())
		meet(t, stores[1], 2, Options{}).assertUsable(t)
		defer time.AfterFunc(brief, func() { end(w, stores) }).Stop()
		_, err := stores[1].Get(t.Context(), "absent")
		assertFault(t, err, class, 0)
	}
}

func TestAGroupsStoreLeavesNoTrace(t *testing.T) {
	directory := filepath.Join(t.TempDir(), "traces")
	w := meet(t, store.NewMemory(), 2, Options{Getenv: settings(map[string]string{"LCCL_TRACE_DIR": directory})})
	stores := w.newStores(t)
	require.NoError(t, stores[0].Close())
	require.Error(t, stores[1].Set(t.Context(), "key", nil))
	assert.NoDirExists(t, directory)
	require.NoError(t, DumpTrace(directory))
	assert.Len(t, readDumps(t, directory), 1)
}
