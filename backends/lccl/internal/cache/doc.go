// Package cache moves memory with an eye to the processor's caches.
// Its copies give the same bytes as Go's own, and differ only in where they leave the cache lines.
//
// Any goroutine may call its functions. One at a time uses a [Copier].
package cache
