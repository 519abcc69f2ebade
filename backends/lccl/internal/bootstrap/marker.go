package bootstrap

import (
	"crypto/rand"
	"net"

	"lccl/backends"
	"lccl/internal/descriptors"
)

// A marker is an abstract Unix socket that carries nothing. A rank holds one from before it knows the
// clique's secret until it offers its host's memory, which needs that secret. So a rank that finds no
// offer can tell, without a clock, whether it is early or will never reach that leader.
type marker struct {
	name string
	conn *net.UnixConn
}

// newMarker returns a marker even with an error.
func newMarker() (*marker, error) {
	m := &marker{name: rand.Text()}
	conn, err := net.ListenUnixgram("unixgram", markerAddress(m.name))
	if err != nil {
		return m, backends.Faultf(backends.ErrSystem, nil, "listening for the host's ranks: %v", err)
	}
	descriptors.OpenedConn(conn)
	m.conn = conn
	return m, nil
}

func markerAddress(name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixgram", Name: "@lccl-" + name}
}

// close may be called again, and on nil.
func (m *marker) close() {
	if m != nil && m.conn != nil {
		descriptors.ClosingConn(m.conn)
		_ = m.conn.Close()
		m.conn = nil
	}
}

func isMarked(name string) bool {
	conn, err := net.DialUnix("unixgram", nil, markerAddress(name))
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
