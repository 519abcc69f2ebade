package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Version is that of everything that ranks say to each other or share in memory.
const Version = 2

const (
	magic        = "lccl"
	preambleSize = len(magic) + 4
	nonceSize    = 16
	greetingSize = preambleSize + 12 + nonceSize
)

// ErrStranger means that the other end is not a rank of this clique.
var ErrStranger = errors.New("the other end does not know this group's secret (is LCCL_SECRET the same there?)")

// A Secret is known to the members of one clique.
type Secret [sha256.Size]byte

// NewSecret derives a secret from a clique's id and the user's passphrase.
func NewSecret(id []byte, passphrase string) Secret {
	return Secret(sign([]byte(passphrase), "secret", id))
}

// Derive returns a value that tells nothing about s.
func (s Secret) Derive(label string, data ...[]byte) []byte { return sign(s[:], label, data...) }

func sign(key []byte, label string, data ...[]byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(append([]byte(label), 0))
	for _, d := range data {
		mac.Write(d)
	}
	return mac.Sum(nil)
}

// A Greeting says who calls whom, and what for.
type Greeting struct {
	From, To int
	Purpose  uint32
}

// Dial proves membership to a listener, and checks the listener's proof. Both
// sides give the same binding, which ties the proofs to an encrypted channel.
func Dial(conn io.ReadWriter, secret Secret, g Greeting, binding []byte) error {
	greeting := binary.LittleEndian.AppendUint32([]byte(magic), Version)
	for _, field := range []uint32{uint32(g.From), uint32(g.To), g.Purpose} {
		greeting = binary.LittleEndian.AppendUint32(greeting, field)
	}
	greeting = append(greeting, newNonce()...)
	if _, err := conn.Write(greeting); err != nil {
		return err
	}
	nonce := make([]byte, nonceSize)
	if _, err := io.ReadFull(conn, nonce); err != nil {
		return fmt.Errorf("the other end refused the greeting: %w", err)
	}
	if err := expect(conn, secret.Derive("listener", greeting, nonce, binding)); err != nil {
		return err
	}
	_, err := conn.Write(secret.Derive("dialer", greeting, nonce, binding))
	return err
}

// Accept is the other side of Dial, for rank self of a clique of size ranks.
func Accept(conn io.ReadWriter, secret Secret, self, size int, binding []byte) (Greeting, error) {
	greeting := make([]byte, greetingSize)
	// The preamble is read alone, so that another protocol is refused without waiting for more.
	if _, err := io.ReadFull(conn, greeting[:preambleSize]); err != nil {
		return Greeting{}, err
	}
	field := func(i int) uint32 { return binary.LittleEndian.Uint32(greeting[len(magic)+4*i:]) }
	if string(greeting[:len(magic)]) != magic || field(0) != Version {
		return Greeting{}, ErrStranger
	}
	if _, err := io.ReadFull(conn, greeting[preambleSize:]); err != nil {
		return Greeting{}, err
	}
	g := Greeting{From: int(field(1)), To: int(field(2)), Purpose: field(3)}
	if g.To != self || g.From >= size {
		return Greeting{}, ErrStranger
	}
	nonce := newNonce()
	if _, err := conn.Write(append(nonce, secret.Derive("listener", greeting, nonce, binding)...)); err != nil {
		return Greeting{}, err
	}
	return g, expect(conn, secret.Derive("dialer", greeting, nonce, binding))
}

func newNonce() []byte {
	nonce := make([]byte, nonceSize)
	_, _ = rand.Read(nonce) // never fails
	return nonce
}

func expect(conn io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if !hmac.Equal(got, want) {
		return ErrStranger
	}
	return nil
}
