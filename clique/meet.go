package clique

import (
	"context"

	"lccl/backends"
	"lccl/internal/rendezvous"
	"lccl/store"
)

// Meet brings together the ranks of a new clique, which share only a store. It
// returns each rank's incarnation, and a new id from rank 0's backend. One who can
// only read the store does not learn the id.
//
// Keys that earlier meetings left in the store, however they ended, do not
// confuse it; meetings that run at the same time need different prefixes. If two
// callers claim one rank, the later takes the place of the earlier, which fails.
// Ranks that give names for the members, such as their ranks in a larger job, must give
// the same: two groups that share a prefix by mistake then get a mismatch, and are not mixed up.
// On ctx's deadline the error is a [backends.Fault] that names the ranks that did
// not come. Finding them can take up to two seconds more.
func Meet(ctx context.Context, s store.Store, c backends.Collectives, rank, size int, names ...int) (
	[]backends.Incarnation, backends.UniqueID, error,
) {
	if c == nil {
		return nil, nil, invalidf("a meeting needs a backend")
	}
	caller := rendezvous.Caller{Rank: rank, Size: size, Incarnation: Self(), Members: names, NewID: c.NewUniqueID}
	met, _, err := rendezvous.Meet(ctx, s, caller, rendezvous.Exchange[any, any]{})
	if err != nil {
		return nil, nil, err
	}
	return met.Incarnations, met.ID, nil
}
