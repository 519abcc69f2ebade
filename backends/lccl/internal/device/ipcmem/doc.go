// Package ipcmem maps device memory of each rank of a host into all the others: by
// CUDA's IPC handles between processes, and by peer access within one.
//
// Nothing here needs a current context.
package ipcmem
