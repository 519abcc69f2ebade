package store

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strconv"
)

// The part of the protocol of torch's TCPStore that we speak. A query is its
// code and its arguments; bytes come after their u64 size. torch uses the
// host's byte order, which is little-endian wherever lccl runs.
const (
	torchValidate   = 0  // magic u32; no reply
	torchSet        = 1  // key, value; no reply
	torchCompareSet = 2  // key, expected, desired; see compareSet
	torchAdd        = 4  // key, delta i64; replies with the sum i64
	torchCheck      = 5  // count u64, keys; replies with a byte, 0 if all exist
	torchWait       = 6  // count u64, keys; replies with a byte, 0, once all exist
	torchDelete     = 8  // key; replies with how many were deleted i64
	torchAppend     = 9  // key, value; no reply
	torchPing       = 13 // nonce u32; replies with the nonce

	torchMagic = 0x3C85F7CE
	// torch's server drops a client that sends more.
	torchMaxValueSize = 8 << 20
)

var errNotTorch = errors.New("the server does not answer as torch's TCPStore does")

// A torchLocation is the TCPStore that torchrun's agent runs at MASTER_PORT.
type torchLocation struct{ address, runID string }

func (l torchLocation) name() string { return "torchrun's store at " + l.address }

func (l torchLocation) newDriver() *torchDriver {
	// TORCHELASTIC_RESTART_COUNT cannot be part of the prefix, because nodes disagree
	// on it: each counts only the restarts that its own workers' failures caused.
	return &torchDriver{newPool(l.connect), "/lccl/1/" + l.runID + "/", []byte(rand.Text())}
}

func (l torchLocation) open(ctx context.Context) (driver, error) {
	d := l.newDriver()
	return d, retry(ctx, isNetworkError, func() error {
		return d.with(ctx, func(torchConn) error { return nil })
	})
}

func (l torchLocation) connect(ctx context.Context) (torchConn, error) {
	s, err := dial(ctx, l.address)
	if err != nil {
		return torchConn{}, err
	}
	conn := torchConn{s}
	return conn, s.during(ctx, func() error { return conn.confirm(le.AppendUint32([]byte{torchValidate}, torchMagic)) })
}

// A torchDriver gives each call a connection, whose closing also ends a wait in the server.
type torchDriver struct {
	pool[torchConn]
	prefix string
	unique []byte // a value that no key has
}

func (d *torchDriver) do(ctx context.Context, r request) (e entry, err error) {
	if size := max(len(r.value), len(r.expected)); size > torchMaxValueSize {
		return entry{}, fmt.Errorf("a value of %d bytes is over torch's limit of %d", size, torchMaxValueSize)
	}
	err = d.with(ctx, func(conn torchConn) error {
		return conn.during(ctx, func() (err error) {
			e, err = d.perform(conn, d.prefix+r.key, r)
			return err
		})
	})
	if isNetworkError(err) {
		err = fmt.Errorf("lost the connection to torchrun: %w", err)
	}
	return e, err
}

func (d *torchDriver) perform(conn torchConn, key string, r request) (entry, error) {
	switch r.op {
	case opSet:
		return entry{exists: true}, conn.confirm(torchQuery(torchSet, key, r.value))
	case opAppend:
		return entry{exists: true}, d.append(conn, key, r.value)
	case opGet:
		return d.get(conn, key)
	case opWait:
		return entry{exists: true}, conn.wait(key)
	case opCheck:
		exists, err := conn.askAbout(torchCheck, key)
		return entry{exists: exists}, err
	case opAdd:
		return d.add(conn, key, r.delta)
	case opCompareAndSet:
		if len(r.expected) > 0 && bytes.Equal(r.expected, r.value) {
			return d.peek(conn, key) // changes nothing
		}
		value, err := conn.compareSet(key, r.expected, r.value)
		if len(r.expected) > 0 && bytes.Equal(value, r.expected) {
			return entry{}, err // a key that held expected would have been changed
		}
		return entry{value, true}, err
	default:
		deleted, err := conn.ask(torchQuery(torchDelete, key), 8)
		return entry{exists: err == nil && le.Uint64(deleted) != 0}, err
	}
}

// peek reads a key in one step. torch's GET cannot, as it does not tell an absent key from an empty one.
func (d *torchDriver) peek(conn torchConn, key string) (entry, error) {
	value, err := conn.compareSet(key, d.unique, d.unique)
	if err != nil || bytes.Equal(value, d.unique) {
		return entry{}, err
	}
	return entry{value, true}, nil
}

func (d *torchDriver) get(conn torchConn, key string) (entry, error) {
	for {
		if e, err := d.peek(conn, key); e.exists || err != nil {
			return e, err
		}
		if err := conn.wait(key); err != nil {
			return entry{}, err
		}
	}
}

// append looks first, because torch lets a value grow too large to be compared or set again.
func (d *torchDriver) append(conn torchConn, key string, value []byte) error {
	old, err := d.peek(conn, key)
	if err != nil {
		return err
	}
	if len(old.value)+len(value) > torchMaxValueSize {
		return errTooLarge
	}
	return conn.confirm(torchQuery(torchAppend, key, value))
}

// add looks first, because torch reads "12abc" as 12 and lets sums wrap. The sum
// is atomic, but the look is not part of it.
func (d *torchDriver) add(conn torchConn, key string, delta int64) (entry, error) {
	old, err := d.peek(conn, key)
	if err != nil {
		return entry{}, err
	}
	if _, err := add(old, delta); err != nil {
		return entry{}, err
	}
	reply, err := conn.ask(le.AppendUint64(torchQuery(torchAdd, key), uint64(delta)), 8)
	if err != nil {
		return entry{}, err
	}
	sum := int64(le.Uint64(reply))
	if before := sum - delta; (sum < before) != (delta < 0) { // another client added after the look
		return entry{}, errOverflow
	}
	return entry{strconv.AppendInt(nil, sum, 10), true}, nil
}

type torchConn struct{ *socket }

func torchQuery(code byte, key string, values ...[]byte) []byte {
	query := appendSized([]byte{code}, []byte(key))
	for _, value := range values {
		query = appendSized(query, value)
	}
	return query
}

func appendSized(b, data []byte) []byte {
	return append(le.AppendUint64(b, uint64(len(data))), data...)
}

func (c torchConn) ask(query []byte, replySize uint32) ([]byte, error) {
	if _, err := c.Write(query); err != nil {
		return nil, err
	}
	return readBytes(c, replySize)
}

// confirm sends a query that has no reply, and returns once the server has carried it out.
func (c torchConn) confirm(query []byte) error {
	const nonce = "lccl"
	echo, err := c.ask(append(append(query, torchPing), nonce...), uint32(len(nonce)))
	if err == nil && string(echo) != nonce {
		return errNotTorch
	}
	return err
}

func (c torchConn) askAbout(code byte, key string) (exists bool, err error) {
	status, err := c.ask(appendSized(le.AppendUint64([]byte{code}, 1), []byte(key)), 1)
	return err == nil && status[0] == 0, err
}

func (c torchConn) wait(key string) error {
	exists, err := c.askAbout(torchWait, key)
	if err == nil && !exists {
		return errNotTorch
	}
	return err
}

// compareSet returns key's value afterwards, or expected if it has none.
func (c torchConn) compareSet(key string, expected, desired []byte) ([]byte, error) {
	if _, err := c.Write(torchQuery(torchCompareSet, key, expected, desired)); err != nil {
		return nil, err
	}
	return readSized(c)
}

func readSized(in io.Reader) ([]byte, error) {
	size, err := readBytes(in, 8)
	if err != nil {
		return nil, err
	}
	if le.Uint64(size) > MaxValueSize {
		return nil, errNotTorch
	}
	return readBytes(in, le.Uint32(size))
}
