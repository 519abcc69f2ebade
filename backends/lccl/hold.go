package lccl

// These implement [backends.Holder]. A collective writes nothing until the ranks have been
// compared, and nothing outside Advance, so there is nothing to hold back or release.

func (e *hostExecution) Hold() bool { return e.turn == 0 || e.turn == 1 && e.waiting }
func (e *hostExecution) Release()   {}

func (s *schedule) Hold() bool { return !s.agreed }
func (s *schedule) Release()   {}

// A sparse sum goes to memory of its own.
func (e *sparseExecution) Hold() bool { return true }
func (e *sparseExecution) Release()   {}
