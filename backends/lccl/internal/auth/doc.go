// Package auth lets two ranks prove to each other that they know their clique's secret.
//
// The dialer sends a greeting with a nonce, the listener answers with a nonce
// and a MAC of both, and the dialer replies with a MAC of its own. Every message
// has a fixed size, so a stranger can make neither side allocate.
package auth
