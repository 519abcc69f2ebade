// Command network runs a job on emulated hosts, which have a chosen rate and round trip between them.
//
//	network [-hosts 2] [-ranks-per-host 1] [-mbits 2000] [-flow-mbits 0] [-rtt 1ms] COMMAND [ARG]...
//
// Each rank is a copy of COMMAND, with torchrun's variables set, and HOST_ADDRESS. A host is a network
// namespace with one TUN device, and this process is the switch between those, so the kernel needs
// no netem. The hosts reach nothing else. The namespaces have no names, and so end with the last
// process in them. Making them needs root.
//
// One goroutine owns the switch. The model in fabric.go makes no system call and reads no clock.
package main
