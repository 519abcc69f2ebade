// Package interhost runs collectives across hosts. Package plan says what each rank does, and
// the one [Executor] here does it, with a [transport.Endpoint] and the host's own collectives.
//
// An Executor is a pipeline through which the segments of all the collectives that are under way
// pass in order. It has no goroutine: whoever advances the oldest collective works on them all,
// as [backends.Overlapper] says. An error in a later one is kept until that is the oldest.
package interhost
