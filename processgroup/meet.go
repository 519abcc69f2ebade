package processgroup

import (
	"context"
	"errors"

	"lccl/backends"
	"lccl/clique"
	"lccl/store"
)

// meet finds the group's other ranks in s. If some do not come, the error says
// which job this rank belongs to, as they may be waiting under another name.
func (g *Group) meet(ctx context.Context, s store.Store) ([]backends.Incarnation, backends.UniqueID, error) {
	incarnations, id, err := clique.Meet(ctx, s, g.backend, g.rank, g.size, g.globalRanks...)
	if meeting, ok := s.(store.Meeting); ok && errors.Is(err, backends.ErrTimeout) {
		err = meeting.Explain(err)
	}
	return incarnations, id, err
}
