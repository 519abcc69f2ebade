// Package tcp is the transport between hosts: links, the sockets under them, and an [Endpoint] over those.
//
// A [Link] is a stream of bytes between two ranks, which outlasts its connections. Each rank has a [Node],
// which has package session make a connection when a link is first needed, and again whenever one breaks.
// Only the lower rank of a pair calls for a link, so there is never a second. The higher one knocks.
//
// Nothing is lost or doubled when a connection is replaced, and no acknowledgement is added to TCP's own:
//
//   - What a kernel has acknowledged can still be read there, even after a reset. So a sender keeps
//     just the bytes that are unacknowledged: in its user's buffer if it may borrow that, and otherwise as a copy.
//   - On a new connection, each end reads the old one dry, and says how many bytes it has had in all.
//     The other goes on from there.
//   - An end counts only once the other has suspended the link, and so has stopped discarding what it keeps.
//     Otherwise the old connection could acknowledge bytes that came too late to be counted.
//
// The node does not judge whether a peer that does not answer has ended: its [Handler] does.
//
// A link's user drives it on its own thread, without blocking and without Go's poller, or else through a [Pipe].
// Any goroutine may call a Node or a Link, but one at a time writes a Link, or uses an Endpoint.
package tcp
