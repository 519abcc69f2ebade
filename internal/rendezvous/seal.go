package rendezvous

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/hpke"
	"crypto/rand"
	"errors"

	"lccl/backends"
)

// A clique's id is its secret, and others may be able to read the store. So rank 0
// encrypts the id under a random key, and that key to each other rank's public key (RFC 9180).
// A sealed id is the encrypted keys in the order of the ranks, then the encrypted id.
const (
	publicKeyBytes = 65
	keyBytes       = 16
	tagBytes       = 16
	sealedKeyBytes = publicKeyBytes + keyBytes + tagBytes
	sealingInfo    = "lccl clique id"
)

// In Go, P-256 makes a key several times as fast as X25519 does, and rank 0 makes one for each rank.
var kem = hpke.DHKEM(ecdh.P256())

// seal encrypts id for every rank of a result but 0.
func seal(id backends.UniqueID, result message) ([]byte, error) {
	key := make([]byte, keyBytes)
	_, _ = rand.Read(key) // never fails
	var sealed []byte
	for rank := 1; rank < result.Size; rank++ {
		recipient, err := kem.NewPublicKey(result.Entries[rank].PublicKey)
		var sealedKey []byte
		if err == nil {
			sealedKey, err = hpke.Seal(recipient, hpke.HKDFSHA256(), hpke.AES128GCM(), []byte(sealingInfo), key)
		}
		if err != nil {
			return nil, backends.Faultf(backends.ErrMismatch, []int{rank}, "rank %d's public key is unusable: %v", rank, err)
		}
		sealed = append(sealed, sealedKey...)
	}
	aead, err := newAEAD(key)
	if err != nil {
		return nil, err
	}
	return aead.Seal(sealed, nil, id, nil), nil
}

// unseal returns the id in a result, to a rank other than 0.
func unseal(result message, rank int, own hpke.PrivateKey) (backends.UniqueID, error) {
	end := (result.Size - 1) * sealedKeyBytes
	if len(result.SealedID) < end {
		return nil, errors.New("the id is cut short")
	}
	sealedKey := result.SealedID[(rank-1)*sealedKeyBytes:][:sealedKeyBytes]
	key, err := hpke.Open(own, hpke.HKDFSHA256(), hpke.AES128GCM(), []byte(sealingInfo), sealedKey)
	if err != nil {
		return nil, err
	}
	aead, err := newAEAD(key)
	if err != nil {
		return nil, err
	}
	return aead.Open(nil, nil, result.SealedID[end:], nil)
}

func newAEAD(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
