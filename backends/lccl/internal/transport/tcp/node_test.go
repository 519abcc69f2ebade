package tcp

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/bootstrap/session"
)

const patience = 30 * time.Second

// failures is a Handler that keeps what Failed is told, and takes a peer to have left if it ends a stream or refuses a call.
type failures chan error

func (failures) Changed(Purpose)                         {}
func (failures) Serve(_ int, _ Purpose, c *session.Conn) { _ = c.Close() }
func (failures) ExpectsCalls() bool                      { return true }
func (failures) Drain(int) bool                          { return false }
func (failures) Unanswered(int, time.Duration, error)    {}
func (failures) Accessed(int, *Pipe)                     {}
func (failures) IsAway(int) bool                         { return false }

func (f failures) Failed(cause error) {
	select {
	case f <- cause:
	default:
	}
}

func (failures) GivesUp(_ int, cause error) bool {
	call, failed := errors.AsType[*session.Unreachable](cause)
	return failed && call.Rejected || errors.Is(cause, io.EOF)
}

func (f failures) first() error {
	select {
	case err := <-f:
		return err
	default:
		return nil
	}
}

func listen(t *testing.T, passphrase string, rank int, encrypt bool) *Node {
	n, err := Listen(session.Options{Secret: auth.NewSecret(nil, passphrase), Rank: rank, Size: 2, Interfaces: "lo", TLS: encrypt, Silence: patience})
	require.NoError(t, err)
	t.Cleanup(n.Close)
	return n
}

func pair(t *testing.T, encrypt bool) (nodes [2]*Node, failed failures) {
	nodes, failed = [2]*Node{listen(t, "ours", 0, encrypt), listen(t, "ours", 1, encrypt)}, make(failures, 16)
	for _, n := range nodes {
		n.Start([][]netip.AddrPort{nodes[0].Addresses(), nodes[1].Addresses()}, failed)
	}
	return nodes, failed
}

var payload = bytes.Repeat([]byte("a private gradient "), 10_000)

func carry(t *testing.T, from, to *Node, purpose Purpose) {
	out, in := from.Link(to.Rank, purpose), to.Link(from.Rank, purpose)
	got, deadline := make([]byte, len(payload)), time.Now().Add(patience)
	for written, read := 0, 0; read < len(got); {
		require.True(t, time.Now().Before(deadline), "%d bytes came", read)
		if written < len(payload) {
			n, _ := out.Write(nil, payload[written:])
			written += n
		}
		n, _ := in.Read(got[read:])
		if read += n; n == 0 {
			time.Sleep(time.Millisecond)
		}
	}
	require.True(t, bytes.Equal(payload, got))
}

func TestLinksCarryBytesWhicheverRankAsksFirst(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		nodes, failed := pair(t, encrypt)
		for i, purpose := range []Purpose{Collectives, Messages, Collectives.Numbered(MaxLinks - 1)} {
			first, second := nodes[i%2], nodes[1-i%2]
			l := first.Link(second.Rank, purpose)
			require.Eventually(t, l.Connected, patience, time.Millisecond)
			carry(t, first, second, purpose)
			carry(t, second, first, purpose)
			assert.Equal(t, encrypt, l.socket.sealer != nil)
		}
		assert.NoError(t, failed.first())
	}
}

func TestUnknownPurposesAreRefused(t *testing.T) {
	nodes, _ := pair(t, false)
	for _, purpose := range []Purpose{Messages.Numbered(MaxLinks), drain | knock, drain.Numbered(1), 2 * knock, Messages | knock} {
		_, err := nodes[0].Call(t.Context(), 1, uint32(purpose))
		assert.Error(t, err, "purpose %#x", purpose)
	}
}

func TestLinkEndsIfThePeerLeavesAfterAKnock(t *testing.T) {
	nodes, failed := pair(t, false)
	deaf, _ := nodes[0].link(1, Messages)
	deaf.connecting = 1 // so that it takes the knock, but never calls back
	l := nodes[1].Link(0, Messages)
	require.Never(t, l.Ended, 200*time.Millisecond, 10*time.Millisecond)
	nodes[0].Leave()
	assert.Eventually(t, l.Ended, patience, 10*time.Millisecond)
	assert.NoError(t, failed.first())
}
