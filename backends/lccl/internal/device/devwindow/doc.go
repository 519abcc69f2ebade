// Package devwindow has windows in the memory of the GPUs of one host.
//
// Every rank maps every other's memory, so an access is a kernel on the caller's stream, and
// has reached its peer when it ends. Nothing runs on the host, or at the target.
//
// [Windows] is called as a [gpu.Engine] is.
package devwindow
