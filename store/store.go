package store

import (
	"context"
	"errors"
	"fmt"
)

// A Store is a key-value table that all ranks can reach. Keys and values are
// arbitrary bytes, and an empty value is a value. The semantics are those of
// PyTorch's stores.
//
// Methods may be called from any goroutine, and a blocked one holds up no other.
// Each gives up when ctx ends, with an error that wraps ctx's. No method keeps
// a slice that it was given, and the caller owns those that it gets back.
type Store interface {
	// Set gives key a value.
	Set(ctx context.Context, key string, value []byte) error
	// Get returns key's value, waiting until it has one.
	Get(ctx context.Context, key string) ([]byte, error)
	// Wait returns once each of keys has had a value.
	Wait(ctx context.Context, keys ...string) error
	// Check reports, without waiting, whether all of keys have values.
	Check(ctx context.Context, keys ...string) (bool, error)
	// Add atomically adds delta to the decimal number under key, which starts at
	// 0, and returns the sum.
	Add(ctx context.Context, key string, delta int64) (int64, error)
	// CompareAndSet atomically gives key the value desired, if its value is
	// expected, or if it has none and expected is empty. It returns the value
	// that key then has, and whether it has one.
	CompareAndSet(ctx context.Context, key string, expected, desired []byte) (current []byte, exists bool, err error)
	// Delete removes key, and reports whether it had a value.
	Delete(ctx context.Context, key string) (bool, error)
}

// An Appender is a Store that can extend a value. The stores of this package all can.
//
// CompareAndSet cannot stand in for it: two callers that append the same bytes
// both get back the value that they desired, though only one has written it.
type Appender interface {
	// Append atomically adds value to the end of key's, which starts empty.
	Append(ctx context.Context, key string, value []byte) error
}

// Append calls s's Append. If s is not an [Appender], the error wraps [errors.ErrUnsupported].
func Append(ctx context.Context, s Store, key string, value []byte) error {
	appender, ok := s.(Appender)
	if !ok {
		return fmt.Errorf("%w: this store cannot append", errors.ErrUnsupported)
	}
	return appender.Append(ctx, key, value)
}

// A Served is a Store that is reached over the network. Ranks prefer the link that reaches it.
type Served interface {
	// Host returns the server's name or address, without a port, or "" if there is none.
	Host() string
}

// Host calls s's Host. If s is not [Served], it returns "".
func Host(s Store) string {
	if served, ok := s.(Served); ok {
		return served.Host()
	}
	return ""
}
