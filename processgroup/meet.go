package processgroup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strconv"

	"lccl/backends"
	"lccl/clique"
	"lccl/internal/fastpath"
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
		return nil, g.opError("create", 0, err)
	}
	return g, nil
}

// FromEnv is New for a program started by torchrun, or with RANK and WORLD_SIZE
// set. The ranks meet at url, as for [store.Open], or if that is empty in the
// store that torchrun's variables describe.
func FromEnv(ctx context.Context, url string, options Options) (*Group, error) {
	if options.Getenv == nil {
		options.Getenv = os.Getenv
	}
	getenv := options.Getenv
	rank, rankErr := strconv.Atoi(getenv("RANK"))
	size, sizeErr := strconv.Atoi(getenv("WORLD_SIZE"))
	if rankErr != nil || sizeErr != nil {
		return nil, fmt.Errorf("lccl: %w", invalidf("RANK is %q and WORLD_SIZE is %q: set both to numbers, "+
			"or start the program with torchrun", getenv("RANK"), getenv("WORLD_SIZE")))
	}
	g, err := newGroup(rank, size, options)
	if err == nil {
		err = g.joinAt(ctx, url)
	}
	if err != nil {
		return nil, g.opError("create", 0, err)
	}
	return g, nil
}

func (g *Group) joinAt(ctx context.Context, url string) (err error) {
	ctx, cancel := context.WithTimeout(ctx, g.Timeout())
	defer cancel()
	var client store.Client
	if url == "" {
		client, err = store.OpenFromEnv(ctx, g.getenv, g.rank)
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
	s = store.ForMeeting("lccl/"+strconv.Quote(g.name)+"/", s)
	incarnations, id, err := g.meet(ctx, s)
	if err != nil {
		return storeError(err)
	}
	members := make([]clique.Member, g.size)
	for r, incarnation := range incarnations {
		members[r] = clique.Member{ID: r, Incarnation: incarnation}
	}
	// The id is a secret; its digest is as unique.
	key, err := clique.NewKey(fmt.Sprintf("%.12x", sha256.Sum256(id)), members...)
	if err != nil {
		return err
	}
	return g.acquire(ctx, clique.Request{
		Key: key, Config: backends.Config{Store: s},
		ID: func(context.Context) (backends.UniqueID, error) { return id, nil },
	})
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

func (g *Group) acquire(ctx context.Context, r clique.Request) error {
	r.Collectives, r.Rank, r.Config.Getenv = g.backend, g.rank, g.getenv
	hold, err := clique.Acquire(ctx, r)
	if err == nil {
		g.adopt(hold)
	}
	return err
}

func (g *Group) adopt(hold *clique.Lock) {
	g.hold, g.comm = hold, hold.Communicator()
	if provider, ok := g.comm.(fastpath.Provider); ok {
		g.fastPath = provider.FastPath()
		g.fastPathLimit = g.fastPath.Limit()
	}
	if g.traced {
		g.register()
	}
}

// meet finds the group's other ranks in s. If some do not come, the error says
// which job this rank belongs to, as they may be waiting under another name.
func (g *Group) meet(ctx context.Context, s store.Store) ([]backends.Incarnation, backends.UniqueID, error) {
	incarnations, id, err := clique.Meet(ctx, s, g.backend, g.rank, g.size, g.globalRanks...)
	if meeting, ok := s.(store.Meeting); ok && errors.Is(err, backends.ErrTimeout) {
		err = meeting.Explain(err)
	}
	return incarnations, id, err
}
