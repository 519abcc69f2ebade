package auth

import (
	"encoding/binary"
	"fmt"
	"net"
)

// LocalAddress returns that of rank's abstract Unix socket for a purpose. Only members can work it out.
func (s Secret) LocalAddress(purpose string, rank int) *net.UnixAddr {
	name := s.Derive(purpose, binary.AppendVarint(nil, int64(rank)))[:16]
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@lccl-%x", name)}
}

// An Owned is a connection whose Close method calls [Close].
type Owned struct{ Conn }

// Close never fails.
func (c Owned) Close() error {
	Close(c.Conn)
	return nil
}
