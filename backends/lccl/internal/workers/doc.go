// Package workers lends idle cores to a rank that has much memory to move.
// Helpers only run the stripes that they are given, so results do not depend on them.
//
// One goroutine at a time uses a [Pool].
package workers
