// Package composite has the operations that are made of several collectives: a sparse
// all-reduce, and the comparison of ranks whose data go another way.
//
// Each part carries the whole operation's fingerprint. Like any collective,
// one runs at a time, on whichever goroutine advances it.
package composite
