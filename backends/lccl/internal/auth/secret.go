package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
)

// Version is that of everything that ranks say to each other or share in memory.
const Version = 6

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
