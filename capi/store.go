package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"lccl/backends"
	"lccl/processgroup"
	"lccl/store"
)

// withTimeout runs a call of a store, whose errors have no class of their own.
func withTimeout(timeout C.int64_t, call func(context.Context) error) error {
	limit, err := waitLimit(timeout)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return asStoreError(call(ctx))
}

func asStoreError(err error) error {
	if err != nil && statusOf(err) == C.LCCL_ERROR_INTERNAL {
		return fmt.Errorf("%w: %w", processgroup.ErrStore, err)
	}
	return err
}

func addStore(out *C.lccl_store, open func() (store.Client, error)) C.lccl_status {
	return export(func() error {
		if out == nil {
			return null("store")
		}
		*out = 0
		client, err := open()
		if err == nil {
			*out = C.lccl_store(stores.add(client))
		}
		return err
	})
}

//export lcclgo_store_open
func lcclgo_store_open(url *C.const_char, rank C.int, timeout C.int64_t, out *C.lccl_store) C.lccl_status {
	return addStore(out, func() (client store.Client, err error) {
		err = withTimeout(timeout, func(ctx context.Context) (err error) {
			if url == nil {
				client, err = store.OpenFromEnv(ctx, getenv, int(rank))
			} else {
				client, err = store.OpenWithEnv(ctx, C.GoString(url), getenv, int(rank))
			}
			return err
		})
		return client, err
	})
}

//export lcclgo_store_create_in_memory
func lcclgo_store_create_in_memory(out *C.lccl_store) C.lccl_status {
	return addStore(out, func() (store.Client, error) { return store.NewMemory(), nil })
}

//export lcclgo_store_create_in_group
func lcclgo_store_create_in_group(handle C.lccl_group, out *C.lccl_store) C.lccl_status {
	return addStore(out, func() (store.Client, error) {
		g, err := groups.get(uint64(handle))
		if err != nil {
			return nil, err
		}
		return g.NewStore(context.Background())
	})
}

//export lcclgo_store_create_for_meeting
func lcclgo_store_create_for_meeting(handle C.lccl_store, prefix *C.const_char, out *C.lccl_store) C.lccl_status {
	return addStore(out, func() (store.Client, error) {
		s, err := stores.get(uint64(handle))
		if err != nil {
			return nil, err
		}
		return meetingView{store.ForMeeting(C.GoString(prefix), s)}, nil
	})
}

// A meetingView lets a caller meet by a protocol of its own.
type meetingView struct{ store.Meeting }

// Close does nothing: the store under the view has its own handle.
func (meetingView) Close() error { return nil }

func (v meetingView) Get(ctx context.Context, key string) ([]byte, error) {
	value, err := v.Meeting.Get(ctx, key)
	return value, v.explainTimeout(err)
}

func (v meetingView) Wait(ctx context.Context, keys ...string) error {
	return v.explainTimeout(v.Meeting.Wait(ctx, keys...))
}

func (v meetingView) explainTimeout(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return v.Explain(err)
	}
	return err
}

//export lcclgo_store_close
func lcclgo_store_close(handle C.lccl_store) C.lccl_status {
	return withHandle(stores.remove, handle, func(client store.Client) error {
		return withTimeout(C.LCCL_FOREVER, func(context.Context) error { return client.Close() })
	})
}

// withKeys runs call on a store, if the n keys at first and all of outputs are not null.
func withKeys(
	handle C.lccl_store, first **C.char, n C.size_t, timeout C.int64_t, outputs []unsafe.Pointer,
	call func(ctx context.Context, s store.Store, keys []string) error,
) C.lccl_status {
	return withHandle(stores.get, handle, func(s store.Client) error {
		if slices.Contains(outputs, nil) {
			return null("a pointer for the result")
		}
		keys, err := texts(first, n, "keys", "a key")
		if err != nil {
			return err
		}
		return withTimeout(timeout, func(ctx context.Context) error { return call(ctx, s, keys) })
	})
}

type pointers = []unsafe.Pointer

func valueFrom(data unsafe.Pointer, length C.size_t) ([]byte, error) {
	if err := checkValueSize(uint64(length)); err != nil {
		return nil, err
	}
	first := (*byte)(data)
	return array(&first, length, "a value")
}

func checkValueSize(size uint64) error {
	if size > store.MaxValueSize {
		return invalidf("a value of %d bytes is more than %d", size, store.MaxValueSize)
	}
	return nil
}

// giveValue hands the caller a copy of value, which is not null even if empty.
func giveValue(value []byte, data *unsafe.Pointer, length *C.size_t) error {
	// Unlike C.malloc, calloc is not wrapped by cgo to end the process when it fails.
	if *data = C.calloc(C.size_t(len(value))+1, 1); *data == nil {
		return backends.Faultf(backends.ErrSystem, nil, "no memory for a value of %d bytes", len(value))
	}
	*length = C.size_t(copy(unsafe.Slice((*byte)(*data), len(value)), value))
	return nil
}

//export lcclgo_store_set
func lcclgo_store_set(
	handle C.lccl_store, key *C.const_char, data *C.const_void, length C.size_t, timeout C.int64_t,
) C.lccl_status {
	return withKeys(handle, &key, 1, timeout, nil, func(ctx context.Context, s store.Store, keys []string) error {
		value, err := valueFrom(unsafe.Pointer(data), length)
		if err != nil {
			return err
		}
		return s.Set(ctx, keys[0], value)
	})
}

//export lcclgo_store_append
func lcclgo_store_append(
	handle C.lccl_store, key *C.const_char, data *C.const_void, length C.size_t, timeout C.int64_t,
) C.lccl_status {
	return withKeys(handle, &key, 1, timeout, nil, func(ctx context.Context, s store.Store, keys []string) error {
		value, err := valueFrom(unsafe.Pointer(data), length)
		if err != nil {
			return err
		}
		if err = store.Append(ctx, s, keys[0], value); errors.Is(err, errors.ErrUnsupported) {
			return fmt.Errorf("%w: %w", backends.ErrUnsupported, err)
		}
		return err
	})
}

//export lcclgo_store_get
func lcclgo_store_get(
	handle C.lccl_store, key *C.const_char, timeout C.int64_t, data *unsafe.Pointer, length *C.size_t,
) C.lccl_status {
	outputs := pointers{unsafe.Pointer(data), unsafe.Pointer(length)}
	return withKeys(handle, &key, 1, timeout, outputs, func(ctx context.Context, s store.Store, keys []string) error {
		value, err := s.Get(ctx, keys[0])
		if err != nil {
			return err
		}
		return giveValue(value, data, length)
	})
}

//export lcclgo_store_wait
func lcclgo_store_wait(handle C.lccl_store, first *C.const_key, n C.size_t, timeout C.int64_t) C.lccl_status {
	wait := func(ctx context.Context, s store.Store, keys []string) error { return s.Wait(ctx, keys...) }
	return withKeys(handle, (**C.char)(first), n, timeout, nil, wait)
}

//export lcclgo_store_check
func lcclgo_store_check(
	handle C.lccl_store, first *C.const_key, n C.size_t, timeout C.int64_t, allExist *C.int,
) C.lccl_status {
	names, outputs := (**C.char)(first), pointers{unsafe.Pointer(allExist)}
	return withKeys(handle, names, n, timeout, outputs, func(ctx context.Context, s store.Store, keys []string) error {
		exist, err := s.Check(ctx, keys...)
		*allExist = cBool(exist)
		return err
	})
}

//export lcclgo_store_add
func lcclgo_store_add(handle C.lccl_store, key *C.const_char, delta, timeout C.int64_t, sum *C.int64_t) C.lccl_status {
	outputs := pointers{unsafe.Pointer(sum)}
	return withKeys(handle, &key, 1, timeout, outputs, func(ctx context.Context, s store.Store, keys []string) error {
		total, err := s.Add(ctx, keys[0], int64(delta))
		*sum = C.int64_t(total)
		return err
	})
}

//export lcclgo_store_compare_set
func lcclgo_store_compare_set(
	handle C.lccl_store, key *C.const_char, expected *C.const_void, expectedLength C.size_t,
	desired *C.const_void, desiredLength C.size_t, timeout C.int64_t, data *unsafe.Pointer, length *C.size_t,
) C.lccl_status {
	outputs := pointers{unsafe.Pointer(data), unsafe.Pointer(length)}
	return withKeys(handle, &key, 1, timeout, outputs, func(ctx context.Context, s store.Store, keys []string) error {
		*data, *length = nil, 0
		old, oldErr := valueFrom(unsafe.Pointer(expected), expectedLength)
		wanted, wantedErr := valueFrom(unsafe.Pointer(desired), desiredLength)
		if err := errors.Join(oldErr, wantedErr); err != nil {
			return err
		}
		current, exists, err := s.CompareAndSet(ctx, keys[0], old, wanted)
		if err != nil || !exists {
			return err
		}
		return giveValue(current, data, length)
	})
}

//export lcclgo_store_delete
func lcclgo_store_delete(handle C.lccl_store, key *C.const_char, timeout C.int64_t, existed *C.int) C.lccl_status {
	outputs := pointers{unsafe.Pointer(existed)}
	return withKeys(handle, &key, 1, timeout, outputs, func(ctx context.Context, s store.Store, keys []string) error {
		had, err := s.Delete(ctx, keys[0])
		*existed = cBool(had)
		return err
	})
}
