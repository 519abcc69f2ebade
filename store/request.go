package store

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"
)

// MaxValueSize is the size in bytes of the largest value that a store takes.
const MaxValueSize = 16 << 20

const maxKeySize = 4096

// An op is a kind of request. Its numbers are part of the TCP protocol.
type op byte

const (
	opSet op = iota + 1
	opGet
	opWait
	opCheck
	opAdd
	opCompareAndSet
	opDelete
	opAppend
)

var opNames = [...]string{
	opSet: "set", opGet: "get", opWait: "wait for", opCheck: "check",
	opAdd: "add to", opCompareAndSet: "compare and set", opDelete: "delete", opAppend: "append to",
}

func (o op) String() string { return opNames[o] }

// blocks reports whether a request has no answer until its key has a value.
func (o op) blocks() bool { return o == opGet || o == opWait }

// A request is one operation on one key.
type request struct {
	op       op
	key      string
	value    []byte // of opSet, opAppend and opCompareAndSet
	expected []byte // of opCompareAndSet
	delta    int64  // of opAdd
}

// An entry is the state of a key. As the answer to a request, it is the state
// afterwards, except that opDelete tells whether the key existed before.
type entry struct {
	value  []byte
	exists bool
}

var (
	errNotANumber = errors.New("its value is not a 64-bit decimal number")
	errOverflow   = errors.New("the sum overflows 64 bits")
	errTooLarge   = errors.New("the value would grow over the store's limit")
)

func (r request) validate() error {
	if len(r.key) > maxKeySize {
		return fmt.Errorf("a key of %d bytes is over the limit of %d", len(r.key), maxKeySize)
	}
	if size := max(len(r.value), len(r.expected)); size > MaxValueSize {
		return fmt.Errorf("a value of %d bytes is over the limit of %d", size, MaxValueSize)
	}
	return nil
}

// apply defines what requests mean: it returns the state that r leaves a key
// in, and whether r wrote it. The state may share memory with r or old.
func (r request) apply(old entry) (next entry, written bool, err error) {
	switch r.op {
	case opSet:
		return entry{r.value, true}, true, nil
	case opAppend:
		if len(old.value)+len(r.value) > MaxValueSize {
			return old, false, errTooLarge
		}
		return entry{slices.Concat(old.value, r.value), true}, true, nil
	case opAdd:
		sum, err := add(old, r.delta)
		if err != nil {
			return old, false, err
		}
		return entry{strconv.AppendInt(nil, sum, 10), true}, true, nil
	case opCompareAndSet:
		if bytes.Equal(old.value, r.expected) {
			return entry{r.value, true}, true, nil
		}
	case opDelete:
		return entry{}, old.exists, nil
	}
	return old, false, nil
}

// answer is the reply to r when it took a key from old to next.
func (r request) answer(old, next entry) entry {
	switch r.op {
	case opGet, opAdd, opCompareAndSet:
		return entry{bytes.Clone(next.value), next.exists}
	case opDelete:
		return entry{exists: old.exists}
	default:
		return entry{exists: next.exists}
	}
}

func add(old entry, delta int64) (int64, error) {
	if !old.exists {
		return delta, nil
	}
	n, err := parseNumber(old.value)
	if err != nil {
		return 0, err
	}
	sum := n + delta
	if (sum < n) != (delta < 0) {
		return 0, errOverflow
	}
	return sum, nil
}

// parseNumber takes only the spelling that Add writes, as Redis does.
func parseNumber(value []byte) (int64, error) {
	n, err := strconv.ParseInt(string(value), 10, 64)
	if err != nil || strconv.FormatInt(n, 10) != string(value) {
		return 0, errNotANumber
	}
	return n, nil
}
