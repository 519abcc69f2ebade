package processgroup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strconv"

	"lccl/backends"
	"lccl/internal/incarnation"
	"lccl/internal/launcher"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// New joins the group of size ranks that meets in s, and returns when all have.
// The store is not used afterwards.
func New(ctx context.Context, s store.Store, rank, size int, options Options) (*Group, error) {
	g, err := newGroup(rank, size, options)
	if err == nil {
		err = g.join(ctx, s)
	}
	if err != nil {
		return nil, g.opError("create", err)
	}
	return g, nil
}

// FromEnv is New for a program started by torchrun, mpirun or Slurm's srun, or with
// RANK and WORLD_SIZE set. The ranks meet at url, as for [store.Open]. If that is empty,
// they meet at MASTER_ADDR and MASTER_PORT, or else where the launcher's variables suggest.
func FromEnv(ctx context.Context, url string, options Options) (*Group, error) {
	if options.Getenv == nil {
		options.Getenv = os.Getenv
	}
	process, err := launcher.Read(options.Getenv)
	if err != nil {
		return nil, fmt.Errorf("lccl: %w", err)
	}
	g, err := newGroup(process.Rank, process.Size, options)
	if err == nil {
		err = g.joinAt(ctx, url, process)
	}
	if err != nil {
		return nil, g.opError("create", err)
	}
	return g, nil
}

func (g *Group) joinAt(ctx context.Context, url string, process launcher.Process) (err error) {
	ctx, cancel := context.WithTimeout(ctx, g.Timeout())
	defer cancel()
	var client store.Client
	if url == "" {
		var meeting launcher.Meeting
		if meeting, err = process.Meeting(); err != nil {
			return fmt.Errorf("%w: %w", store.ErrLocation, err)
		}
		client, err = store.OpenFromEnv(ctx, meeting.Over(g.getenv), g.rank)
	} else {
		client, err = store.OpenWithEnv(ctx, url, g.getenv, g.rank)
	}
	if err != nil {
		return storeError(err)
	}
	// The ranks are connected, or have failed for a better reason than this.
	defer func() { _ = client.Close() }()
	return g.join(ctx, client)
}

func (g *Group) join(ctx context.Context, s store.Store) error {
	if s == nil {
		return invalidf("there is no store")
	}
	ctx, cancel := context.WithTimeout(ctx, g.Timeout())
	defer cancel()
	comm, met, err := g.meet(ctx, backends.Config{Store: store.ForMeeting("lccl/"+strconv.Quote(g.name)+"/", s), Getenv: g.getenv})
	if err != nil {
		return storeError(err)
	}
	// The id is a secret; its digest is as unique.
	g.adopt(comm, roster{name: digestOf(met.ID), processes: met.Incarnations})
	return nil
}

func (g *Group) meet(ctx context.Context, config backends.Config) (backends.Communicator, backends.Clique, error) {
	caller := rendezvous.Caller{
		Rank: g.rank, Size: g.size, Incarnation: incarnation.Self(), Members: g.globalRanks, NewID: g.backend.NewUniqueID,
	}
	if backend, ok := g.backend.(rendezvous.Backend); ok {
		return backend.Meet(ctx, caller, config)
	}
	met, _, err := rendezvous.Meet(ctx, config.Store, caller, rendezvous.Exchange[any, any]{})
	if err != nil {
		return nil, met, err
	}
	made, err := g.backend.NewCommunicators(ctx, met, []backends.LocalRank{{Rank: g.rank, Config: config}})
	if err != nil {
		return nil, met, err
	}
	return made[0], met, nil
}

// ErrStore is the class of a failure of the store in which a group meets.
var ErrStore = errors.New("the store failed")

// storeError gives a class to an error from the store, which has none.
func storeError(err error) error {
	if _, classed := errors.AsType[*backends.Fault](err); classed || errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrStore, err)
}

// A roster says which group this is, and where its ranks live.
type roster struct {
	// name is the same on all the group's ranks, and in no other group.
	name      string
	processes []backends.Incarnation
	// unwatch stops the news of deaths that other groups have seen.
	unwatch func()
}

func digestOf(data []byte) string { return fmt.Sprintf("%.12x", sha256.Sum256(data)) }

// child returns the roster of a group of r's oldRanks. Name tells it from their others.
func (r roster) child(name string, oldRanks []int) roster {
	child := roster{name: digestOf(fmt.Appendf(nil, "%s %q %v", r.name, name, oldRanks))}
	for _, old := range oldRanks {
		child.processes = append(child.processes, r.processes[old])
	}
	return child
}

func (g *Group) adopt(comm backends.Communicator, r roster) {
	g.comm, g.roster = comm, r
	g.subgroups.made, g.subgroups.tried = map[string]int{}, map[string]int{}
	g.roster.unwatch = incarnation.Watch(func(dead ...backends.Incarnation) {
		if loss := incarnation.Loss(r.processes, dead); loss != nil {
			comm.Abort(loss)
		}
	})
	g.openQueue()
}

func (g *Group) leaveClique() error {
	g.roster.unwatch()
	return g.comm.Close()
}
