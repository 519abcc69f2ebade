package store

import (
	"errors"
	"fmt"
	"io"
)

// The protocol of the TCP store. Numbers are little-endian.
//
//	hello    magic, version u32, rank u32     the client's first, then the server's
//	request  id u64, op u8, delta i64, sizes of key, expected and value u32, their bytes
//	reply    id u64, status u8, size u32, a value or an error's text
//
// A request gets at most one reply, in any order. opCancel has none, and ends
// the blocked request that has the same id.
const (
	tcpMagic   = "lccl-tcp"
	tcpVersion = 1

	helloSize         = 16
	requestHeaderSize = 29
	replyHeaderSize   = 13

	opCancel op = 0
)

const (
	statusAbsent byte = iota
	statusExists
	statusFailed
)

var (
	errForeignPeer = errors.New("the port is held by a program that is not an lccl store")
	errVersion     = errors.New("the ranks run different versions of lccl")
	errBadFrame    = errors.New("the peer sent a malformed message")
)

func encodeHello(rank int) []byte {
	return le.AppendUint32(le.AppendUint32([]byte(tcpMagic), tcpVersion), uint32(rank))
}

func readHello(r io.Reader) (rank uint32, err error) {
	b, err := readBytes(r, helloSize)
	switch {
	case err != nil:
		return 0, err
	case string(b[:8]) != tcpMagic:
		return 0, errForeignPeer
	case le.Uint32(b[8:]) != tcpVersion:
		return 0, fmt.Errorf("%w: store protocol %d here, %d there", errVersion, tcpVersion, le.Uint32(b[8:]))
	}
	return le.Uint32(b[12:]), nil
}

func encodeRequest(id uint64, r request) []byte {
	b := make([]byte, 0, requestHeaderSize+len(r.key)+len(r.expected)+len(r.value))
	b = le.AppendUint64(append(le.AppendUint64(b, id), byte(r.op)), uint64(r.delta))
	for _, size := range []int{len(r.key), len(r.expected), len(r.value)} {
		b = le.AppendUint32(b, uint32(size))
	}
	return append(append(append(b, r.key...), r.expected...), r.value...)
}

func readRequest(in io.Reader) (id uint64, r request, err error) {
	head, err := readBytes(in, requestHeaderSize)
	if err != nil {
		return 0, request{}, err
	}
	r = request{op: op(head[8]), delta: int64(le.Uint64(head[9:]))}
	keySize, expectedSize, valueSize := le.Uint32(head[17:]), le.Uint32(head[21:]), le.Uint32(head[25:])
	if r.op > opAppend || keySize > maxKeySize || max(expectedSize, valueSize) > MaxValueSize {
		return 0, request{}, errBadFrame
	}
	body, err := readBytes(in, keySize+expectedSize+valueSize)
	if err != nil {
		return 0, request{}, err
	}
	r.key, r.expected, r.value = string(body[:keySize]), body[keySize:][:expectedSize], body[keySize+expectedSize:]
	return le.Uint64(head), r, nil
}

// A reply is the outcome of the request with the same id.
type reply struct {
	id uint64
	entry
	err error
}

// encode returns the frame in two parts, so that a large value is not copied.
func (r reply) encode() (head, body []byte) {
	status, body := statusAbsent, r.value
	if r.err != nil {
		status, body = statusFailed, []byte(r.err.Error())
	} else if r.exists {
		status = statusExists
	}
	return le.AppendUint32(append(le.AppendUint64(nil, r.id), status), uint32(len(body))), body
}

func readReply(in io.Reader) (reply, error) {
	head, err := readBytes(in, replyHeaderSize)
	if err != nil {
		return reply{}, err
	}
	status, size := head[8], le.Uint32(head[9:])
	if status > statusFailed || size > MaxValueSize {
		return reply{}, errBadFrame
	}
	body, err := readBytes(in, size)
	if err != nil {
		return reply{}, err
	}
	if status == statusFailed {
		return reply{id: le.Uint64(head), err: errors.New(string(body))}, nil
	}
	return reply{id: le.Uint64(head), entry: entry{body, status == statusExists}}, nil
}
