// Package kernels combines buffers element by element: the arithmetic of every reduction.
//
// The bits of a result depend only on the sources' elements at that position and on their order,
// never on length, alignment or CPU. To that end each vector kernel has a twin in plain Go that it
// matches bit for bit, no multiplication is fused with an addition, and every NaN is written with
// all its bits set, since CPUs and compilers disagree on which operand's payload survives.
//
// Like all Go code, the kernels need the thread's floating-point modes to be the defaults: round to
// nearest, and keep subnormals.
package kernels
