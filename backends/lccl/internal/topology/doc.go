// Package topology says which ranks share a host, and what follows from that alone.
// A Placement never changes, so any goroutine may read it.
package topology
