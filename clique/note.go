package clique

import (
	"encoding/binary"
	"errors"
	"fmt"

	"lccl/backends"
)

// A note is any value that [Meet] puts in the store. Its key says what it means.
//
//	version  1 byte
//	rank     4 bytes, big-endian like the rest
//	size     4 bytes
//	count    4 bytes
//	seats    count times: nonce, 8 bytes; incarnation, 8 bytes; names, 8 bytes; public key, 32 bytes
//	id       whatever is left, sealed
type note struct {
	// rank and size are the writer's.
	rank, size int
	// seats belong to rank and those that follow it.
	seats []seat
	// sealedID is in a verdict only. See [seal].
	sealedID []byte
}

// A seat is one call of Meet.
type seat struct {
	nonce       uint64
	incarnation backends.Incarnation
	names       uint64 // a digest of the caller's names for the members, or 0 if it gave none
	publicKey   [publicKeyBytes]byte
}

const (
	noteVersion = 2
	headerBytes = 13
	seatBytes   = 24 + publicKeyBytes
	maxRanks    = 1 << 20
	maxIDBytes  = 4096
)

func (n note) encode() []byte {
	data := append(make([]byte, 0, headerBytes+len(n.seats)*seatBytes+len(n.sealedID)), noteVersion)
	for _, field := range []int{n.rank, n.size, len(n.seats)} {
		data = binary.BigEndian.AppendUint32(data, uint32(field))
	}
	for _, s := range n.seats {
		data = binary.BigEndian.AppendUint64(data, s.nonce)
		data = binary.BigEndian.AppendUint64(data, uint64(s.incarnation))
		data = binary.BigEndian.AppendUint64(data, s.names)
		data = append(data, s.publicKey[:]...)
	}
	return append(data, n.sealedID...)
}

func decodeNote(data []byte) (note, error) {
	if len(data) > 0 && data[0] != noteVersion {
		return note{}, fmt.Errorf("its protocol version is %d, and ours is %d", data[0], noteVersion)
	}
	if len(data) < headerBytes {
		return note{}, errors.New("it is cut short")
	}
	field := func(i int) int { return int(binary.BigEndian.Uint32(data[1+4*i:])) }
	n, count, body := note{rank: field(0), size: field(1)}, field(2), data[headerBytes:]
	if n.size > maxRanks || n.rank >= n.size || count > n.size-n.rank {
		return note{}, fmt.Errorf("it has %d seats from rank %d of %d", count, n.rank, n.size)
	}
	if idBytes := len(body) - count*seatBytes; idBytes < 0 || idBytes > count*sealedKeyBytes+sealingBytes+maxIDBytes {
		return note{}, fmt.Errorf("it has %d bytes for %d seats", len(body), count)
	}
	n.seats, n.sealedID = make([]seat, count), body[count*seatBytes:]
	for i := range n.seats {
		word := func(w int) uint64 { return binary.BigEndian.Uint64(body[i*seatBytes+8*w:]) }
		n.seats[i] = seat{word(0), backends.Incarnation(word(1)), word(2), [publicKeyBytes]byte(body[i*seatBytes+24:])}
		if n.seats[i].incarnation == 0 {
			return note{}, fmt.Errorf("rank %d has no incarnation", n.rank+i)
		}
	}
	return n, nil
}
