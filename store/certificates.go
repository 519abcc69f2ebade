package store

import (
	"crypto/x509"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// Where Linux distributions keep the certificates of the CAs that they trust.
var (
	systemBundles = []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/pki/tls/cacert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem",
	}
	systemCertificateFolders = []string{"/etc/ssl/certs", "/etc/pki/tls/certs"}
)

// trustedCertificates returns the system's CAs. As in OpenSSL, SSL_CERT_FILE
// replaces the system's bundle, and SSL_CERT_DIR its folders.
//
// [x509.SystemCertPool] would not do: it reads them once, from Go's copy of the
// environment, which misses what a C or Python program sets after loading lccl.
func trustedCertificates(getenv func(string) string) (*x509.CertPool, error) {
	roots := x509.NewCertPool()
	if bundle := strings.TrimSpace(getenv("SSL_CERT_FILE")); bundle != "" {
		if err := addCertificates(roots, bundle); err != nil {
			return nil, fmt.Errorf("SSL_CERT_FILE: %w", err)
		}
	} else {
		for _, bundle := range systemBundles {
			if addCertificates(roots, bundle) == nil {
				break
			}
		}
	}
	folders := systemCertificateFolders
	if list := strings.TrimSpace(getenv("SSL_CERT_DIR")); list != "" {
		folders = filepath.SplitList(list)
	}
	for _, folder := range folders {
		entries, _ := os.ReadDir(folder) // a list may name folders that only other systems have
		for _, entry := range entries {
			_ = addCertificates(roots, filepath.Join(folder, entry.Name())) // not every file is a certificate
		}
	}
	return roots, nil
}

func addCertificates(roots *x509.CertPool, path string) error {
	return withFile(path, os.O_RDONLY, func(file *os.File) error {
		pem, err := io.ReadAll(io.LimitReader(file, MaxValueSize))
		if err == nil && !roots.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%q holds no PEM certificate", path)
		}
		return err
	})
}
