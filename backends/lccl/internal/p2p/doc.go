// Package p2p matches sends with receives, over any transport's byte streams.
//
// It has no goroutine. Of the callers that wait in Advance, one at a time is the
// driver, and moves everyone's messages.
//
// A failure ends the transfers that are under way. A later receive still gets a
// message that has arrived whole, unless that could be one meant for a receive that failed.
package p2p
