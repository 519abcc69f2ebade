// Package processgroup is lccl for Go programs: a [Group] of ranks, and the
// operations among them.
//
// A group checks each [Request] before anything is sent, numbers its
// collectives and runs them with the effect of the order issued, and gives every
// operation a deadline. An invalid request harms nothing. Any other failure is
// final, and reaches every rank. Any goroutine may call any function.
package processgroup
