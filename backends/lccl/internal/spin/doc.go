// Package spin decides how a rank passes the time until a peer answers.
// It spins and then yields, each for a bounded time, and leaves sleeping to its caller.
//
// Any goroutine may use a [Manner]. A [Patience] belongs to the one call that it bounds.
package spin
