// Package gpu is what the backends for GPU memory share. A backend is a [Provider]
// of [Engine]s, which put operations on streams. This package does the rest: it
// connects ranks when they first need each other, orders streams, flattens buffers,
// records events, compares the ranks' operations on the host, and names who is late.
package gpu
