// Package backends is the contract that every backend meets: [Collectives]
// makes communicators, and a [Communicator] runs one rank's operations.
//
// Backends move bytes. Checking, numbering, queueing and timing operations is
// the job of package processgroup, which most programs use instead. Package
// backendtest holds the suite that every backend passes.
//
// A failure is final, and reaches every rank. Any goroutine may call a [Collectives]. A [Communicator]
// runs one collective at a time, and messages from any goroutine.
package backends
