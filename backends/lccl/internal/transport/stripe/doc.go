// Package stripe makes one stream of several connections to a peer. Clouds cap the rate of one
// flow, and a kernel caps its buffers, so that one connection cannot fill a long or a fast link.
//
// The sender cuts the stream into frames. Each has a header of 4 bytes: from the low end,
// 20 bits for its length less one, 4 for the stripe on which the next frame comes, and 8 for the sender's window. So the receiver
// reads the frames in order, straight into their buffers, and the kernel holds those that come early. Each direction
// starts on stripe 0, and its sender alone decides how many to use, by trying whether more are faster.
//
// One goroutine at a time uses a [Stream].
package stripe
