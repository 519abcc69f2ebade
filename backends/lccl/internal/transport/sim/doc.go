// Package sim is a transport for tests. Its ranks are goroutines of one process, and its links have
// a seeded delay, a bandwidth and a window, move odd numbers of bytes, and can be cut and healed.
//
// It waits only on channels and timers, so under [testing/synctest] it runs on a virtual clock.
// Any goroutine may call a [Network], and one at a time each [Endpoint].
package sim
