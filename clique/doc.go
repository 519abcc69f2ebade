// Package clique hands out communicators. A clique is an ordered set of ranks,
// named by a [Key]; those that live in this process are its local ranks.
//
// [Meet] lets processes learn of each other through a store. [Acquire] locks a
// clique for one run, creating it, splitting it from another or taking it from
// the cache. [Join] exchanges values between local ranks, and [Abort] fails
// whatever depends on a process that has died.
//
// One run at a time holds a clique. Any goroutine may call these functions.
package clique
