// Package entropy gives random numbers that differ between processes. Those of math/rand may not: Go seeds
// it from what the kernel gave the program at its start, which ranks that are forked from one parent share.
package entropy

import (
	"crypto/rand"
	"encoding/binary"
	"time"
)

// Uint64 returns a random number.
func Uint64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // it never fails
	return binary.NativeEndian.Uint64(b[:])
}

// Below returns a random duration that is shorter than d.
func Below(d time.Duration) time.Duration { return time.Duration(Uint64() % uint64(d)) }
