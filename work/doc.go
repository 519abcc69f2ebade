// Package work follows an operation that runs in the background: its state, outcome, times and
// callbacks. Package processgroup makes each [Work]. Any goroutine may call any function.
package work
