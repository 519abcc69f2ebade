// Package tcp is the transport between hosts.
//
// Each rank has a [Node]. Goroutines make its connections, when they are first
// needed, and check that the other end is a member. From then on a connection
// is a [Link], which its user drives on its own thread without blocking. Control
// connections, made at the start, tell of a rank's end and spread the news of a failure.
package tcp
