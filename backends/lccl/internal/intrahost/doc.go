// Package intrahost runs collectives among the ranks of one host, through shared memory.
//
// The ranks move through numbered rounds together. The first round of a collective
// carries each rank's fingerprint, and no output is written until all have been compared.
// Each element of a reduction comes from one call of the kernel on all ranks' values
// in rank order, so its bits depend on neither the algorithm nor the chunk.
//
// A [Lockstep] runs one collective at a time. Any goroutine may advance it, but
// only one at once. [Lockstep.LastReached] alone may be called beside a collective.
package intrahost
