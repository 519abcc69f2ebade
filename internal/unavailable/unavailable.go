// Package unavailable is for tests that need something which a developer's machine may lack.
package unavailable

import (
	"os"
	"testing"
)

// Skipf skips the test, except in CI, where a test that does not run must not pass.
func Skipf(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// SkipIfQuick leaves the test out of `make test-quick`, which starts no other process
// and builds no double of a GPU.
func SkipIfQuick(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("not a quick test")
	}
}
