package processgroup

// Err returns the failure that has ended the group, or nil.
func (g *Group) Err() error {
	if err := g.comm.Err(); err != nil {
		return g.queue.Told(g.opError("check", g.queue.Fail(err)))
	}
	return nil
}

// OnFailure has callback run once, when this rank first meets the group's failure, on the
// goroutine that meets it and before that reports it; or in this call if it has. If the group
// is closed first, the error is [backends.ErrClosed]. The callback must not close the group,
// or wait for its work. If it panics, the panic is logged.
func (g *Group) OnFailure(callback func(error)) { g.queue.OnFailure(callback) }

// Abort fails every unfinished and later operation, on every rank.
func (g *Group) Abort(reason string) { g.queue.Abort(reason) }
