package auth

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
)

// TLS returns the configuration, for either end, of a handshake that only those who know s can finish.
// They all have the same key, and accept no other.
func (s Secret) TLS() (*tls.Config, error) {
	private := ed25519.NewKeyFromSeed(s.Derive("TLS key"))
	public := private.Public().(ed25519.PublicKey)
	var blank x509.Certificate
	certificate, err := x509.CreateCertificate(rand.Reader, &blank, &blank, public, private)
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		// There is no authority or name to verify. crypto/tls still checks that the other end holds
		// the key of its certificate, and VerifyConnection that this key is ours.
		InsecureSkipVerify: true,
		ClientAuth:         tls.RequireAnyClientCert,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !public.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrStranger
			}
			return nil
		},
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}, err
}
