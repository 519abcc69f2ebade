// Package tuning has the sizes at which the engine changes its algorithms. A Table
// never changes once it is in use, so any goroutine may read it.
package tuning
