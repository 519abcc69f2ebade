// Command capi is liblccl.so, built by build/lib.sh. It translates between
// lccl.h and the Go packages, and decides nothing.
//
// The functions of lccl.h are written in C, and call the lcclgo_ functions here.
// C holds integer handles, never Go pointers, and no panic leaves an export.
//
// Any thread may call any function, but none of a child that was forked after the first call.
package main
