package clique

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl"
	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
	"lccl/store"
)

const doomedProcess = 2

// ranksOf places five ranks in three processes.
var ranksOf = [][]int{{0, 3}, {1, 4}, {2}}

func TestRealProcesses(t *testing.T) {
	unavailable.SkipIfQuick(t)
	url := "file://" + filepath.Join(t.TempDir(), "store")
	for range 2 { // the second job finds whatever the first left in the store
		outputs, errs := together(len(ranksOf), func(i int) (string, error) {
			child, err := subprocess.Start(subprocess.Self("ranks", strconv.Itoa(i), url))
			if err != nil {
				return "", err
			}
			return child.Wait(2 * hang)
		})
		require.NoError(t, errors.Join(errs[:doomedProcess]...), "%s", outputs)
		assert.ErrorContains(t, errs[doomedProcess], "killed", "%s", outputs)
	}
}

// runProcess's arguments are an index into ranksOf, and the store's URL.
func runProcess(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), hang)
	defer cancel()
	index, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	ranks := ranksOf[index]
	s, err := store.Open(ctx, args[1], ranks[0])
	if err != nil {
		return err
	}
	defer s.Close()
	backend := lccl.New()
	defer backend.Destroy()
	_, errs := together(len(ranks), func(i int) (any, error) { return nil, runRank(ctx, s, backend, ranks[i]) })
	return errors.Join(errs...)
}

// runRank joins the world, splits off the ranks that will survive, and carries on with them.
func runRank(ctx context.Context, s store.Store, backend backends.Collectives, rank int) error {
	incarnations, id, err := Meet(ctx, s, backend, rank, 5)
	if err != nil {
		return err
	}
	var members []Member
	for id, incarnation := range incarnations {
		members = append(members, Member{id, incarnation})
	}
	everyone, err1 := NewKey("world", members...)
	survivors, err2 := NewKey("survivors", members[4], members[3], members[1], members[0])
	request := Request{
		Collectives: backend, Key: everyone, Rank: rank,
		ID: func(context.Context) (backends.UniqueID, error) { return id, nil },
	}
	world, err := Acquire(ctx, request)
	if err := errors.Join(err1, err2, err); err != nil {
		return err
	}
	defer world.Release()
	child, err := splitOff(ctx, world, survivors)
	if err != nil {
		return err
	}
	if child == nil {
		// Dying any sooner could fail the others' split.
		if err := s.Wait(ctx, splitKey(id, 0), splitKey(id, 1), splitKey(id, 3), splitKey(id, 4)); err != nil {
			return err
		}
		err := syscall.Kill(os.Getpid(), syscall.SIGKILL)
		time.Sleep(hang)
		return err
	}
	defer child.Release()
	if err := s.Set(ctx, splitKey(id, rank), nil); err != nil {
		return err
	}

	lost := gatherIDs(world)
	Abort(incarnations[2])
	for _, err := range []error{lost, errorOf(Acquire(ctx, request))} {
		var fault *backends.Fault
		if !errors.Is(err, backends.ErrPeerLost) || !errors.As(err, &fault) || !slices.Equal(fault.Ranks, []int{2}) {
			return fmt.Errorf("rank %d was not told that rank 2 died: %w", rank, err)
		}
	}
	return gatherIDs(child)
}

func splitKey(id backends.UniqueID, rank int) string { return fmt.Sprintf("%x/split/%d", id, rank) }
