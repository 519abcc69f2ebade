package backends

import "fmt"

// A Compression makes the data of an [AllReduce] smaller between hosts, at a cost in precision.
// The zero Compression is none. Its values are those of lccl_compression in lccl.h.
type Compression uint8

// CompressInt8 quantizes floats in blocks, each to a byte and a shared scale.
const CompressInt8 Compression = 1

func (c Compression) String() string {
	switch c {
	case 0:
		return "none"
	case CompressInt8:
		return "int8"
	}
	return fmt.Sprintf("compression(%d)", uint8(c))
}
