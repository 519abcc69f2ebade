// Package interhost runs collectives across hosts. Package plan says what each rank does, and
// the one [Executor] here does it, with a [transport.Endpoint] and the host's own collectives.
//
// An Executor runs one collective at a time. Any goroutine may advance it, but only one at once.
package interhost
