// Package lccl is lccl's own engine, the default backend.
//
// The ranks of a host, which may be processes or goroutines, work through shared
// memory, and hosts through TCP. Every collective carries a fingerprint that all ranks
// compare, and a reduction gives the same bits on every rank, in every run and at every size.
//
// This package only puts together those under internal/, which docs/architecture.md
// maps. Its communicators may be called as [lccl/backends.Communicator] says.
package lccl
