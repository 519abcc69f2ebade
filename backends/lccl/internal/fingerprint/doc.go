// Package fingerprint is what ranks compare before a collective writes anything, and
// the errors for when they differ. It has no state.
package fingerprint
