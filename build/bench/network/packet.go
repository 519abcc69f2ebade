package main

import "encoding/binary"

const (
	// Each packet of a TUN device starts with a virtio_net_hdr. It lets the kernel hand over up to 64 KiB
	// of a TCP stream at once, with no checksum, as it does to a network card. That saves most of the CPU.
	virtioHeaderSize = 10
	maxPacketSize    = virtioHeaderSize + 1<<16

	ipHeaderSize  = 20 // without options
	tcpHeaderSize = 20
	protocolTCP   = 6
	flagACK       = 0x10
	// framingSize is what Ethernet adds to a packet: preamble, header, checksum and gap.
	framingSize = 38
)

// A flow is one direction of a connection: the two addresses, and then the two ports.
type flow [12]byte

// A header is what the switch needs to know of a packet.
type header struct {
	flow        flow
	destination [4]byte
	// wireSize is the bytes that it would take on Ethernet, cut into segments.
	wireSize int
	// bareACK is set for a TCP segment that only acknowledges.
	bareACK bool
}

// parse returns false for anything but IPv4.
func parse(data []byte) (h header, ok bool) {
	if len(data) < virtioHeaderSize+ipHeaderSize || data[virtioHeaderSize]>>4 != 4 {
		return h, false
	}
	ip := data[virtioHeaderSize:]
	copy(h.flow[:8], ip[12:20])
	h.destination, h.wireSize = [4]byte(ip[16:20]), len(ip)+framingSize

	tcpStart := int(ip[0]&0x0f) * 4
	if ip[9] != protocolTCP || len(ip) < tcpStart+tcpHeaderSize {
		return h, true
	}
	tcp := ip[tcpStart:]
	copy(h.flow[8:], tcp[:4])
	headers := tcpStart + int(tcp[12]>>4)*4
	payload := len(ip) - headers
	h.bareACK = payload == 0 && tcp[13] == flagACK
	if segmentSize := int(binary.NativeEndian.Uint16(data[4:])); segmentSize > 0 && payload > 0 {
		h.wireSize += (payload - 1) / segmentSize * (headers + framingSize)
	}
	return h, true
}
