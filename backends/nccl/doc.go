// Package nccl is the backend for GPU memory that runs operations with NVIDIA's NCCL.
// It opens the library at first use, and takes torch's copy where there is one.
//
// Reductions are NCCL's own: their order is not the ranks', narrow floats are rounded
// at each step, and a minimum or maximum may pass over a NaN.
//
// A stream goes past an operation only once every rank has confirmed it, since an aborted kernel ends as if
// it had succeeded. Who may call what is as in package backends.
package nccl
