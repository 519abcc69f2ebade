// Package shm is the transport between the ranks of one host.
//
// They share one anonymous file, the segment, so nothing can be left behind.
// It holds a [Bus] for collectives, a [Pipe] for each pair of ranks,
// and the words by which ranks wake each other and report failure. Ranks are
// numbered within the host.
//
// A member is trusted not to write outside its turn, but no length or index is
// taken from the segment without a bound.
package shm
