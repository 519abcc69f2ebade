package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"lccl/backends"
	"lccl/internal/poll"
	"lccl/store"
)

// A callbackStore is a store that the caller supplies, as PyTorch does its own.
type callbackStore struct {
	mu sync.RWMutex // held for reading by each running callback
	// A copy in C's memory, since its context need not be a pointer that Go could hold. Nil once closed.
	callbacks *C.lccl_store_callbacks
	// Which of the optional callbacks there are.
	checks, compares, removes bool
	host                      atomic.Value // a string, once it has been set
}

func newCallbackStore(c *C.lccl_store_callbacks) (store.Client, error) {
	if err := checkStruct(c, "lccl_store_callbacks"); err != nil {
		return nil, err
	}
	if c.set == nil || c.get == nil || c.add == nil {
		return nil, null("one of the store's callbacks")
	}
	copied := C.CBytes(unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c)))
	return &callbackStore{
		callbacks: (*C.lccl_store_callbacks)(copied), checks: c.check != nil, compares: c.compare_set != nil, removes: c.remove != nil,
	}, nil
}

//export lcclgo_store_set_host
func lcclgo_store_set_host(handle C.lccl_store, host *C.const_char) C.lccl_status {
	return withHandle(stores.get, handle, func(client store.Client) error {
		s, ok := client.(*callbackStore)
		if !ok {
			return invalidf("the store is not from lccl_store_create, and knows its own host")
		}
		s.host.Store(C.GoString(host))
		return nil
	})
}

// Host implements [store.Served].
func (s *callbackStore) Host() string {
	host, _ := s.host.Load().(string)
	return host
}

func (s *callbackStore) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	C.bridge_store_release(s.callbacks)
	C.free(unsafe.Pointer(s.callbacks))
	s.callbacks = nil
	return nil
}

// call runs one callback on key, and returns its reply.
func (s *callbackStore) call(
	ctx context.Context, verb, key string, callback func(key *C.char, reply *C.lccl_reply) C.int,
) ([]byte, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case s.callbacks == nil:
		return nil, errors.New("the store has been closed")
	case strings.ContainsRune(key, 0):
		return nil, invalidf("the key %q has a NUL", key)
	}
	cKey, reply := C.CString(key), new(C.lccl_reply)
	defer C.free(unsafe.Pointer(cKey))
	code := callback(cKey, reply)
	defer C.free(reply.data)
	if reply.failed != 0 || reply.length > store.MaxValueSize {
		return nil, fmt.Errorf("%s %q: the reply is too large", verb, key)
	}
	value := C.GoBytes(reply.data, C.int(reply.length))
	if code != 0 {
		return nil, fmt.Errorf("%s %q: the callback returned %d: %s", verb, key, code, value)
	}
	return value, nil
}

// cValue returns a pointer that is not null even if value is empty.
func cValue(value []byte) (unsafe.Pointer, C.size_t) {
	return unsafe.Pointer(unsafe.SliceData(append(value[:len(value):len(value)], 0))), C.size_t(len(value))
}

func (s *callbackStore) Set(ctx context.Context, key string, value []byte) error {
	if err := checkValueSize(uint64(len(value))); err != nil {
		return err
	}
	data, length := cValue(value)
	_, err := s.call(ctx, "set", key, func(key *C.char, reply *C.lccl_reply) C.int {
		return C.bridge_store_set(s.callbacks, key, data, length, reply)
	})
	return err
}

func (s *callbackStore) Get(ctx context.Context, key string) (value []byte, err error) {
	err = poll.Until(ctx, func() (found bool, err error) {
		value, err = s.call(ctx, "get", key, func(key *C.char, reply *C.lccl_reply) C.int {
			code := C.bridge_store_get(s.callbacks, key, reply)
			if found = code != C.LCCL_PENDING; !found {
				return C.LCCL_OK
			}
			return code
		})
		return found, err
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for %q: %w", key, err)
	}
	return value, nil
}

func (s *callbackStore) Wait(ctx context.Context, keys ...string) error {
	for _, key := range keys {
		if err := poll.Until(ctx, func() (bool, error) { return s.Check(ctx, key) }); err != nil {
			return fmt.Errorf("waiting for %q: %w", key, err)
		}
	}
	return nil
}

func (s *callbackStore) Check(ctx context.Context, keys ...string) (bool, error) {
	for _, key := range keys {
		var exists C.int
		_, err := s.call(ctx, "check", key, func(key *C.char, reply *C.lccl_reply) C.int {
			if s.checks {
				return C.bridge_store_check(s.callbacks, key, &exists, reply)
			}
			code := C.bridge_store_get(s.callbacks, key, reply)
			if exists = cBool(code != C.LCCL_PENDING); exists == 0 {
				return C.LCCL_OK
			}
			return code
		})
		if err != nil || exists == 0 {
			return false, err
		}
	}
	return true, nil
}

func (s *callbackStore) Add(ctx context.Context, key string, delta int64) (int64, error) {
	var sum C.int64_t
	_, err := s.call(ctx, "add", key, func(key *C.char, reply *C.lccl_reply) C.int {
		return C.bridge_store_add(s.callbacks, key, C.int64_t(delta), &sum, reply)
	})
	return int64(sum), err
}

func (s *callbackStore) CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, bool, error) {
	if !s.compares {
		return nil, false, backends.Faultf(backends.ErrUnsupported, nil, "the store has no compare_set")
	}
	if err := checkValueSize(uint64(max(len(expected), len(desired)))); err != nil {
		return nil, false, err
	}
	var exists C.int
	old, oldLength := cValue(expected)
	wanted, wantedLength := cValue(desired)
	current, err := s.call(ctx, "compare and set", key, func(key *C.char, reply *C.lccl_reply) C.int {
		return C.bridge_store_compare_set(s.callbacks, key, old, oldLength, wanted, wantedLength, &exists, reply)
	})
	return current, exists != 0, err
}

func (s *callbackStore) Delete(ctx context.Context, key string) (bool, error) {
	if !s.removes {
		return false, backends.Faultf(backends.ErrUnsupported, nil, "the store has no remove")
	}
	var existed C.int
	_, err := s.call(ctx, "delete", key, func(key *C.char, reply *C.lccl_reply) C.int {
		return C.bridge_store_remove(s.callbacks, key, &existed, reply)
	})
	return existed != 0, err
}

//export lcclgo_store_create
func lcclgo_store_create(callbacks *C.const_store_callbacks, out *C.lccl_store) C.lccl_status {
	return addStore(out, func() (store.Client, error) { return newCallbackStore(callbacks) })
}
