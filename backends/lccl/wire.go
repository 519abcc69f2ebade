package lccl

import (
	"slices"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport/stream"
	"lccl/backends/lccl/internal/transport/tcp"
	"lccl/internal/clock"
)

// A wire moves a collective's buffers between this rank and those of other
// hosts. The ranks have agreed on the operation, so both ends of a link know
// what comes next, and the bytes go bare.
type wire struct {
	remote *remote
	lines  map[int]*line
	busy   []*line     // those with something to send or receive
	links  []*tcp.Link // scratch
	// laggard is one more than the rank that drive last had to wait for, if any.
	laggard int
}

// A line is the queues of one link.
type line struct {
	link            *tcp.Link
	sends, receives []parcel
	writer          stream.Writer
	reader          stream.Reader
	// sending and receiving are set while the head of that queue is under way.
	sending, receiving bool
}

type parcel struct {
	header []byte
	buffer backends.Buffer
	// awaited, if not nil, counts this parcel until it has arrived.
	awaited *int
}

func (w *wire) line(peer int) *line {
	l := w.lines[peer]
	if l == nil {
		l = &line{link: w.remote.node.Link(peer, tcp.Collectives)}
		w.lines[peer] = l
	}
	if l.idle() {
		w.busy = append(w.busy, l)
	}
	return l
}

func (l *line) idle() bool { return len(l.sends) == 0 && len(l.receives) == 0 }

func (w *wire) send(peer int, header []byte, b backends.Buffer) {
	if len(header)+b.Size() > 0 {
		l := w.line(peer)
		l.sends = append(l.sends, parcel{header: header, buffer: b})
	}
}

func (w *wire) receive(peer int, b backends.Buffer, awaited *int) {
	if b.Size() == 0 {
		return
	}
	l := w.line(peer)
	l.receives = append(l.receives, parcel{buffer: b, awaited: awaited})
	if awaited != nil {
		*awaited++
	}
}

// step makes at most one write and one read, so that each direction keeps the other's peer busy.
func (l *line) step() (moved bool) {
	if len(l.sends) > 0 {
		if !l.sending {
			l.writer.Reset(l.sends[0].header, l.sends[0].buffer)
		}
		n, _ := l.writer.Step(l.link) // a tcp.Link reports trouble to its handler
		if l.sending = !l.writer.Done(); !l.sending {
			l.writer.Reset(nil, backends.Buffer{})
			dequeue(&l.sends)
		}
		moved = n > 0
	}
	if len(l.receives) > 0 {
		if !l.receiving {
			l.reader.Reset(l.receives[0].buffer)
		}
		n, _ := l.reader.Step(l.link)
		if l.receiving = !l.reader.Done(); !l.receiving {
			l.reader.Reset(backends.Buffer{})
			if awaited := dequeue(&l.receives).awaited; awaited != nil {
				*awaited--
			}
		}
		moved = moved || n > 0
	}
	return moved
}

func dequeue[T any](queue *[]T) T {
	first := (*queue)[0]
	*queue = slices.Delete(*queue, 0, 1)
	return first
}

func (w *wire) pump() (moved bool) {
	w.busy = slices.DeleteFunc(w.busy, func(l *line) bool {
		moved = l.step() || moved
		return l.idle()
	})
	return moved
}

// drive moves bytes until *awaited is 0, or if that is nil until nothing is
// queued, or until patience runs out. It reports which.
func (w *wire) drive(p *spin.Patience, awaited *int, operation func() string) (bool, error) {
	r := w.remote
	w.laggard = 0
	for passes := 1; len(w.busy) > 0 && (awaited == nil || *awaited > 0); passes++ {
		if passes%turnsPerLook == 0 && p.Left(clock.Now()) <= 0 {
			return false, nil
		}
		if w.pump() {
			continue
		}
		if w.laggard = w.busy[0].link.Peer() + 1; r.manner.Poll(p, w.pump) {
			continue
		}
		// Trouble is looked for first but reported last: a rank may write, then leave or die.
		trouble := r.comm.health.probe(clock.Now())
		w.links = w.links[:0]
		for _, l := range w.busy {
			if w.links = append(w.links, l.link); trouble == nil && l.link.Ended() {
				trouble = leftEarly(l.link.Peer(), operation())
			}
		}
		r.waiter.Watch(w.links) // forgets what the links wanted before this last try
		if w.pump() {
			continue
		}
		d := nap(p)
		if trouble != nil || d == 0 {
			return false, trouble
		}
		r.waiter.Watch(w.links)
		r.waiter.Wait(d)
	}
	return true, nil
}

// peers returns the ranks that the wire is waiting for.
func (w *wire) peers() (peers []int) {
	for _, l := range w.busy {
		peers = append(peers, l.link.Peer())
	}
	slices.Sort(peers)
	return peers
}
