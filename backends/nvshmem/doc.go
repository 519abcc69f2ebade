// Package nvshmem is the backend on NVIDIA's NVSHMEM, whose host library it opens at first use.
//
// NVSHMEM joins the processes, provides the symmetric heap, and carries puts, gets and signals.
// Its own collectives and waits cannot time out or be aborted, and they end the process where
// ranks share a GPU without MPS. So ranks stage data in the heap, and wait and reduce with lccl's
// kernels, unless LCCL_NVSHMEM_NATIVE asks for NVSHMEM's teams and collectives.
//
// A process has one NVSHMEM world at a time. It is the one that torch has started, or else is made
// of the ranks of the first group that connects. Every other group must lie within it. It ends when
// all its ranks have closed their last group and released their last window.
//
// Who may call what is as in package backends.
package nvshmem
