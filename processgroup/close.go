package processgroup

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"lccl/internal/queue"
)

// Close leaves the group in good order, which fails only those ranks that go on to need this one.
//
// It first finishes the collectives and sends that were issued, and their callbacks, for as long as
// the other ranks could still complete them, and at most for their timeouts. Then it waits until
// the others have its data. After a few seconds it logs whom it waits for. Receives that no message
// has matched by then, or within half a second, end with [backends.ErrClosed]. To give up
// work instead, call [Group.Abort] first.
//
// If an operation has failed and the program has not learnt of that, Close returns its error. The
// group is closed all the same: nothing touches its buffers, though callbacks may still be running.
func (g *Group) Close() error { return g.Shutdown(context.Background()) }

// Shutdown is Close, but gives up the unfinished operations when ctx ends.
func (g *Group) Shutdown(ctx context.Context) error { return g.close(ctx, func() {}) }

// Exit is Close for a process that is ending, and so must be prompt. Operations get half a second, or
// five on a GPU, and what is dropped or has failed unseen is logged. It still waits until the other ranks
// have the data of finished operations. While it waits, it calls alive about ten times a second.
func (g *Group) Exit(alive func()) {
	g.queue.Hasten()
	if err := g.close(context.Background(), alive); err != nil {
		slog.Error(err.Error())
	}
}

func (g *Group) close(ctx context.Context, alive func()) (err error) {
	queue.VacatePlaces()
	g.closed.Do(func() {
		flushErr := g.queue.Depart(ctx, alive)
		releaseErr := errors.Join(g.closeDevices(), g.leaveClique())
		if err = cmp.Or(g.queue.Unseen(flushErr), releaseErr); ctx.Err() != nil {
			err = withCause(ctx, err)
		}
	})
	return err
}
