// Package settings reads the engine's LCCL_* variables.
// Each is optional, and one that is invalid gives an error that names it.
//
// [Settings] do not change once read, so any goroutine may use them.
package settings
