package rma

import (
	"bufio"
	"errors"
	"io"
	"slices"

	"lccl/backends"
)

// readAhead lets one system call fetch many small frames.
const readAhead = 16 << 10

// Serve takes over conn, and applies what peer sends on it. It does not block.
func (x *Exchange) Serve(peer int, conn Conn) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.ctx.Err() != nil || x.served[peer] != nil {
		_ = conn.Close() // nothing was written
		return
	}
	x.served[peer] = conn
	x.running.Go(func() {
		t := target{exchange: x, origin: peer, in: bufio.NewReaderSize(conn, readAhead), out: conn}
		// A connection that ends is for its origin, or for those that watch the origin, to report.
		if fault, refused := errors.AsType[*backends.Fault](t.serve()); refused {
			_ = x.network.Fail(fault)
		}
		_ = conn.Close() // the origin knows what it has not had
		x.mu.Lock()
		defer x.mu.Unlock()
		delete(x.served, peer)
	})
}

// A target serves one origin. It trusts nothing in a frame.
type target struct {
	exchange *Exchange
	origin   int
	in       *bufio.Reader
	out      io.Writer
	// scratch holds a payload, so that no window is held while the origin is waited for.
	scratch []byte
	lent    *Window // the one that the last frame located, if it did
}

// serve returns a fault, or the error that ended the connection.
func (t *target) serve() error {
	var head [frameSize]byte
	err := t.acknowledge()
	for err == nil {
		if _, err = io.ReadFull(t.in, head[:]); err == nil {
			err = t.answer(decodeFrame(head[:]))
		}
	}
	return err
}

func (t *target) acknowledge() error {
	_, err := t.out.Write([]byte{0})
	return err
}

func (t *target) answer(f frame) error {
	if t.lent != nil {
		t.lent.borrowers.Delete(t.origin)
		t.lent = nil
	}
	switch {
	case f.kind == flush:
		return t.acknowledge()
	case f.kind != write && f.kind != read && f.kind != locate, int(f.size) > t.exchange.Frame, f.update > backends.Add:
		return t.violation("a frame of kind %d, size %d and update %d", f.kind, f.size, f.update)
	}
	t.scratch = slices.Grow(t.scratch[:0], int(f.size))[:f.size]
	if f.kind == write {
		if _, err := io.ReadFull(t.in, t.scratch); err != nil {
			return err
		}
	}
	err := t.apply(f)
	if err == nil && f.kind != write {
		_, err = t.out.Write(t.scratch)
	}
	return err
}

func (t *target) apply(f frame) error {
	x := t.exchange
	x.mu.Lock()
	w := x.windows[f.window]
	x.mu.Unlock()
	if w == nil {
		return refusal(t.origin, x.rank, f.window)
	}
	w.serving.RLock()
	defer w.serving.RUnlock()
	size, width := uint64(len(w.own.data)), uint64(w.dtype.Size())
	switch {
	case w.closed.Load():
		return refusal(t.origin, x.rank, f.window)
	case f.dtype != w.dtype:
		return t.violation("%v for a window of %v", f.dtype, w.dtype)
	case f.offset > size || uint64(f.size) > size-f.offset || (f.offset|uint64(f.size))%width != 0:
		return t.violation("%d bytes at offset %d for a window of %d bytes of %v", f.size, f.offset, size, w.dtype)
	case f.update != 0 && int(f.signal) >= len(w.own.signals):
		return t.violation("signal %d for a window with %d", f.signal, len(w.own.signals))
	}
	// The fences pair with the owner's own, which is how the race detector learns of the order.
	w.fence()
	switch f.kind {
	case locate:
		return t.lend(w)
	case read:
		copy(t.scratch, w.own.data[f.offset:])
	default:
		copy(w.own.data[f.offset:], t.scratch)
	}
	w.fence()
	w.own.update(int(f.signal), f.update, f.value)
	return nil
}
