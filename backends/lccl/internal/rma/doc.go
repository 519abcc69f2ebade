// Package rma runs the operations on one rank's windows.
//
// A peer's memory that is mapped here is simply copied to and from. Any other is
// reached through a connection, which this rank is the origin of and a goroutine
// of the target serves. All of a window's accesses from one rank to another go
// the same way, and take effect in the order started.
package rma
