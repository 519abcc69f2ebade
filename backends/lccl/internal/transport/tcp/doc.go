// Package tcp is the transport between hosts: links, the sockets under them, and an [Endpoint] over those.
//
// Each rank has a [Node], which has package session make a connection when it is first needed.
// From then on that is a [Link], which its user drives on its own thread, without blocking and without
// Go's poller. Only the lower rank of a pair makes their link for a purpose, so there is never a second.
// The node does not judge why a link has broken: its [Handler] does.
//
// Any goroutine may call a Node. One at a time reads and writes a Link, or uses a [Waiter] or an Endpoint.
package tcp
