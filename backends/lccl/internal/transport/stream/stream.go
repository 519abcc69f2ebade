package stream

import "lccl/backends"

// scratchSize is a multiple of every element size.
const scratchSize = 32 << 10

// A Link is an ordered stream of bytes to and from one rank. Calls never block,
// and may move fewer bytes than they were given, or none.
type Link interface {
	// Write sends a prefix of header followed by payload.
	Write(header, payload []byte) (int, error)
	Read(dst []byte) (int, error)
}

// A Borrower is a Link that has to keep what it has sent for a while, and would rather not copy it.
type Borrower interface {
	// Borrow is Write, but payload must stay unchanged until it is no longer Borrowed.
	Borrow(header, payload []byte) (int, error)
	// Borrowed returns how many of the last bytes written may still be referred to. With hurry, it copies what its memory allows.
	Borrowed(hurry bool) int
	// ReturnAll copies all that is borrowed.
	ReturnAll()
}

// cursor walks a buffer, one run of memory at a time.
type cursor struct {
	buffer  backends.Buffer
	offset  int    // where run ends in buffer
	run     []byte // what is left of the current run
	staged  []byte // all of the current run, if it is in scratch
	scratch []byte
}

func (c *cursor) reset(b backends.Buffer) { *c = cursor{buffer: b, scratch: c.scratch} }

func (c *cursor) done() bool { return len(c.run) == 0 && c.offset == c.buffer.Size() }

func (c *cursor) nextRun() {
	rest := c.buffer.Size() - c.offset
	c.staged = nil
	if c.run = c.buffer.Window(c.offset, rest); c.run == nil {
		n := min(rest, scratchSize)
		if c.run = c.buffer.Window(c.offset, n); c.run == nil {
			if c.scratch == nil {
				c.scratch = make([]byte, scratchSize)
			}
			c.run, c.staged = c.scratch[:n], c.scratch[:n]
		}
	}
	c.offset += len(c.run)
}

// A Writer writes a header and then a buffer. The zero Writer is Done.
type Writer struct {
	header []byte
	cursor
}

// Reset starts a new frame. Both header and payload must stay unchanged until Done.
func (w *Writer) Reset(header []byte, payload backends.Buffer) {
	w.header = header
	w.reset(payload)
}

// Done reports whether the link has taken the whole frame.
func (w *Writer) Done() bool { return len(w.header) == 0 && w.done() }

// HeaderDone reports whether it has taken the header.
func (w *Writer) HeaderDone() bool { return len(w.header) == 0 }

// Step makes one write, and returns how many bytes the link took. It lends the payload
// to borrower, which is link or nil. One that is gathered in scratch cannot be lent.
func (w *Writer) Step(link Link, borrower Borrower) (n int, err error) {
	if len(w.run) == 0 && !w.done() {
		if w.nextRun(); w.staged != nil {
			w.buffer.Load(w.staged, w.offset-len(w.staged))
		}
	}
	if borrower != nil && w.staged == nil {
		n, err = borrower.Borrow(w.header, w.run)
	} else {
		n, err = link.Write(w.header, w.run)
	}
	ofHeader := min(n, len(w.header))
	w.header, w.run = w.header[ofHeader:], w.run[n-ofHeader:]
	return n, err
}

// A Reader fills a buffer. The zero Reader is Done.
type Reader struct{ cursor }

// Reset starts to fill dst.
func (r *Reader) Reset(dst backends.Buffer) { r.reset(dst) }

// Done reports whether the buffer is full.
func (r *Reader) Done() bool { return r.done() }

// Step makes one read, which must not be Done, and returns how many bytes the link had.
func (r *Reader) Step(link Link) (int, error) {
	if len(r.run) == 0 {
		r.nextRun()
	}
	n, err := link.Read(r.run)
	if r.run = r.run[n:]; len(r.run) == 0 && r.staged != nil {
		r.buffer.Store(r.staged, r.offset-len(r.staged))
	}
	return n, err
}
