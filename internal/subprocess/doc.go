// Package subprocess is how tests start other processes: ranks, servers, and the test binary
// itself, on this host or in network namespaces of their own.
//
// No process outlives the test binary, and no namespace has a name, so nothing is left behind
// however a test ends. A test that cannot make its namespaces is skipped, but fails in CI.
//
// Any goroutine may use a [Process] or a [Host], except that a call which can end the test is for the test's own.
package subprocess
