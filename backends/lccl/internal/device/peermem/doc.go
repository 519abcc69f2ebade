// Package peermem runs collectives in kernels that write straight into the other
// ranks' device memory. It is for a few ranks of one host, which may share GPUs.
package peermem
