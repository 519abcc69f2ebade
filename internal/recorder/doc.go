// Package recorder is the flight recorder: a ring of a group's last operations, from which package
// trace's dumps are made. It is always on, so it allocates nothing for an operation, and turns
// the clock's ticks into times only for a dump. Its owner lets one goroutine call it at a time.
package recorder
