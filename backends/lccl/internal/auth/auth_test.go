package auth

import (
	"bytes"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	ours  = NewSecret([]byte("id"), "passphrase")
	hello = Greeting{From: 3, To: 1, Purpose: 7}
)

type duplex struct {
	io.Reader
	io.Writer
}

// meet has a caller dial rank 1 of 4, and returns what the caller sent.
func meet(t testing.TB, secret Secret, g Greeting, binding string) (sent []byte, dialErr, acceptErr error) {
	caller, listener := net.Pipe()
	dialed := make(chan error)
	var record bytes.Buffer
	go func() {
		err := Dial(duplex{caller, io.MultiWriter(&record, caller)}, secret, g, []byte(binding))
		_ = caller.Close()
		dialed <- err
	}()
	got, acceptErr := Accept(listener, ours, 1, 4, []byte("channel"))
	if _ = listener.Close(); acceptErr == nil {
		assert.Equal(t, g, got)
	}
	dialErr = <-dialed
	return record.Bytes(), dialErr, acceptErr
}

func TestOnlyMembersPass(t *testing.T) {
	for name, tc := range map[string]struct {
		secret   Secret
		greeting Greeting
		binding  string
	}{
		"member":             {ours, hello, "channel"},
		"another passphrase": {NewSecret([]byte("id"), ""), hello, "channel"},
		"another clique":     {NewSecret([]byte("di"), "passphrase"), hello, "channel"},
		"another channel":    {ours, hello, "relay"},
		"for another rank":   {ours, Greeting{From: 3, To: 2}, "channel"},
		"from no rank":       {ours, Greeting{From: 4, To: 1}, "channel"},
		"from below zero":    {ours, Greeting{From: -1, To: 1}, "channel"},
	} {
		_, dialErr, acceptErr := meet(t, tc.secret, tc.greeting, tc.binding)
		assert.Equal(t, name == "member", dialErr == nil, "%s: %v", name, dialErr)
		assert.Equal(t, name == "member", acceptErr == nil, "%s: %v", name, acceptErr)
	}
}

func TestAnotherVersionIsRefusedAfterEightBytes(t *testing.T) {
	var answer bytes.Buffer
	_, err := Accept(duplex{bytes.NewReader([]byte{'l', 'c', 'c', 'l', Version + 1, 0, 0, 0}), &answer}, ours, 1, 4, nil)
	assert.ErrorIs(t, err, ErrStranger)
	assert.Zero(t, answer.Len())
}

func TestTheListenersOwnProofDoesNotPass(t *testing.T) {
	sent, _, _ := meet(t, ours, hello, "channel")
	caller, listener := net.Pipe()
	defer listener.Close()
	go func() {
		answer := make([]byte, nonceSize+len(ours))
		_, _ = caller.Write(sent[:greetingSize])
		_, _ = io.ReadFull(caller, answer)
		_, _ = caller.Write(answer[nonceSize:])
	}()
	_, err := Accept(listener, ours, 1, 4, []byte("channel"))
	assert.ErrorIs(t, err, ErrStranger)
}

// No fixed bytes can pass, not even those of a handshake that did.
func FuzzAccept(f *testing.F) {
	replay, dialErr, acceptErr := meet(f, ours, hello, "channel")
	require.NoError(f, dialErr)
	require.NoError(f, acceptErr)
	f.Add(replay)
	f.Add(replay[:greetingSize-1])
	f.Add(slices.Concat(replay[:preambleSize], bytes.Repeat([]byte{255}, 200)))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, input []byte) {
		in := bytes.NewReader(input)
		_, err := Accept(duplex{in, io.Discard}, ours, 1, 4, []byte("channel"))
		require.Error(t, err)
		require.LessOrEqual(t, len(input)-in.Len(), len(replay))
	})
}

func TestServerBoundsSilentCallers(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	members := make(chan Conn, 1)
	server := Open(listener, func(conn Conn) func() {
		if _, err := Accept(conn, ours, 1, 4, nil); err != nil {
			return nil
		}
		return func() { members <- conn }
	})
	defer server.Close()
	call := func() net.Conn {
		conn, err := net.Dial("tcp", listener.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(6*handshakeTime)))
		return conn
	}

	var silent []net.Conn
	for range maxCallers + 100 {
		silent = append(silent, call())
	}
	member := call()
	require.NoError(t, Dial(member, ours, hello, nil))
	kept := <-members
	defer Close(kept)
	server.mu.Lock()
	assert.LessOrEqual(t, server.callers.Len(), maxCallers)
	server.mu.Unlock()

	last := call() // its deadline passes after the one that the member had
	for _, conn := range append(silent, last) {
		_, err := conn.Read(make([]byte, 1))
		require.Error(t, err)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
	_, err = kept.Write([]byte{1})
	assert.NoError(t, err, "a member has no deadline")
}
