package backendtest

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"lccl/backends"
)

// A message is a send and the receive that it must meet.
type message struct {
	from, to   int
	send, recv *backends.Op
	in, out    *tensor
	data       []byte
}

func (w *world) message(from, to, tag int, dtype backends.DType, count int) message {
	m := message{from: from, to: to, data: noise(w.rng, count*dtype.Size())}
	layout := func() layout {
		if count > 1<<14 { // spares the suite's own loops
			return pick(w.rng, plain, unaligned, padded)
		}
		return w.anyLayout(0)
	}
	m.in, m.out = w.place(layout(), dtype, m.data), w.place(layout(), dtype, noise(w.rng, len(m.data)))
	m.send = &backends.Op{Kind: backends.Send, DType: dtype, Peer: to, Tag: tag, In: m.in.buffer}
	m.recv = &backends.Op{Kind: backends.Recv, DType: dtype, Peer: from, Tag: tag, Out: m.out.buffer}
	return m
}

func (m message) verify() error {
	err := errors.Join(m.out.holds(false, m.data), m.in.holds(false, m.data))
	if m.recv.Peer != m.from {
		err = fmt.Errorf("the sender is given as %d", m.recv.Peer)
	}
	if err != nil {
		return fmt.Errorf("%d bytes from rank %d to rank %d with tag %d: %w", len(m.data), m.from, m.to, m.send.Tag, err)
	}
	return nil
}

// exchange has each rank start its ends of all messages, in order, and finish them.
func (w *world) exchange(messages ...message) {
	w.t.Helper()
	w.must(func(rank int) error { return w.exchangeOn(rank, messages...) })
}

func (w *world) exchangeOn(rank int, messages ...message) error {
	var ops []*backends.Op
	for _, m := range messages {
		if m.from == rank {
			ops = append(ops, m.send)
		}
		if m.to == rank {
			ops = append(ops, m.recv)
		}
	}
	if w.device != nil && len(ops) > 0 { // both ends of a message must use a batch, or neither
		ops = batchOf(ops)
	}
	err := w.do(rank, ops...)
	for _, m := range messages {
		if m.to == rank && err == nil {
			err = m.verify()
		}
	}
	return err
}

// sendAllThenReceive has the senders start everything at once, while the one
// receiver takes the messages singly, in the order given by receives.
func (w *world) sendAllThenReceive(sends, receives []message) {
	w.t.Helper()
	w.must(func(rank int) error {
		if rank != receives[0].to {
			return w.exchangeOn(rank, sends...)
		}
		time.Sleep(moment)
		for _, m := range receives {
			if err := w.exchangeOn(rank, m); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *suite) messageSizes() []int {
	sizes := []int{0, 1, s.large()}
	for _, threshold := range s.Thresholds {
		sizes = append(sizes, max(threshold-1, 0), threshold, threshold+1)
	}
	return sizes
}

func (s *suite) messages(t *testing.T) {
	t.Run("EverySize", func(t *testing.T) {
		w := s.newWorld(t, 2)
		for _, size := range append(s.messageSizes(), 4*s.large()) {
			w.exchange(w.message(0, 1, 0, backends.Uint8, size))
			// Both ranks send before they receive.
			there, back := w.message(0, 1, 0, backends.Uint8, size), w.message(1, 0, 0, backends.Uint8, size)
			w.must(func(rank int) error {
				return w.do(rank, [][]*backends.Op{{there.send, back.recv}, {back.send, there.recv}}[rank]...)
			})
			require.NoError(t, errors.Join(there.verify(), back.verify()))
		}
	})
	t.Run("EveryPair", func(t *testing.T) {
		s.eachWorld(t, []int{1, 5}, func(w *world) {
			var all []message
			for i := range w.size() * w.size() {
				all = append(all, w.message(i/w.size(), i%w.size(), 7, backends.Float32, 1+i))
			}
			w.exchange(all...)
		})
		s.eachWorld(t, []int{64}, func(w *world) {
			var ring []message
			for rank := range w.size() {
				ring = append(ring, w.message(rank, (rank+1)%w.size(), 0, backends.Float32, 3))
			}
			w.exchange(ring...)
		})
	})
	s.onHost(t, "ToSelf", func(t *testing.T) {
		w := s.newWorld(t, 2)
		for _, size := range s.messageSizes() {
			early, late := w.message(1, 1, 0, backends.Uint8, size), w.message(1, 1, 0, backends.Uint8, size)
			late.recv.Peer = backends.AnySource
			require.NoError(t, w.do(1, early.send, early.recv, late.recv, late.send))
			require.NoError(t, errors.Join(early.verify(), late.verify()))
		}
	})
	t.Run("OneTagKeepsItsOrder", func(t *testing.T) {
		w := s.newWorld(t, 2)
		batch := func() (all []message) {
			for _, size := range slices.Concat(s.messageSizes(), []int{8, 8, 8}) {
				all = append(all, w.message(0, 1, 3, backends.Uint8, size))
			}
			return all
		}
		w.exchange(batch()...)
		all := batch()
		w.sendAllThenReceive(all, all)
	})
	s.onHost(t, "TagsInAnyOrder", func(t *testing.T) {
		w := s.newWorld(t, 3)
		var sends []message
		for tag, size := range s.messageSizes() {
			sends = append(sends, w.message(0, 2, tag, backends.Uint8, size), w.message(1, 2, tag, backends.Uint8, size))
		}
		sends = append(sends, w.message(0, 2, math.MaxInt32, backends.Uint8, 5), w.message(0, 2, 1<<16, backends.Uint8, 5))
		receives := slices.Clone(sends)
		slices.Reverse(receives)
		w.sendAllThenReceive(sends, receives)
	})
	s.onHost(t, "ManyUnmatched", func(t *testing.T) {
		w := s.newWorld(t, 2)
		var sends []message
		for tag := range 300 {
			sends = append(sends, w.message(0, 1, tag, backends.Int32, w.rng.IntN(24)))
		}
		receives := slices.Clone(sends)
		w.rng.Shuffle(len(receives), func(i, j int) { receives[i], receives[j] = receives[j], receives[i] })
		w.sendAllThenReceive(sends, receives)
	})
	s.onHost(t, "AnySource", s.anySource)
	s.onHost(t, "ManyGoroutinesBesideCollectives", s.concurrentMessages)
}

func (s *suite) anySource(t *testing.T) {
	w := s.newWorld(t, 4)
	for _, size := range []int{8, s.large()} {
		// A message with another tag is there all along, and must be passed over.
		decoy := w.message(1, 0, 6, backends.Uint8, size)
		all, sent := []message{decoy}, map[int][][]byte{}
		for i := range 6 {
			m := w.message(1+i%3, 0, 5, backends.Uint8, size)
			m.recv.Peer = backends.AnySource
			all, sent[m.from] = append(all, m), append(sent[m.from], m.data)
		}
		w.must(func(rank int) error {
			if rank != 0 {
				return w.exchangeOn(rank, all...)
			}
			for _, m := range all[1:] {
				if err := w.do(0, m.recv); err != nil {
					return err
				}
				queue := sent[m.recv.Peer]
				if len(queue) == 0 {
					return fmt.Errorf("the sender is given as %d, which has no message left", m.recv.Peer)
				}
				if err := m.out.holds(false, queue[0]); err != nil {
					return err
				}
				sent[m.recv.Peer] = queue[1:]
			}
			return w.exchangeOn(0, decoy)
		})
	}
}

func (s *suite) concurrentMessages(t *testing.T) {
	const goroutines, rounds = 4, 12
	w := s.newWorld(t, 3)
	var steps []step
	var byTag [goroutines][rounds]message
	for round := range rounds {
		size := pick(w.rng, 8, 200)
		if round == rounds/2 {
			size = s.large()
		}
		steps = append(steps, w.sum(size), w.prepareBarrier())
		for tag := range byTag {
			from := w.rng.IntN(w.size())
			byTag[tag][round] = w.message(from, (from+1+w.rng.IntN(2))%w.size(), tag, backends.Uint8, size)
		}
	}
	w.must(func(rank int) error {
		return errors.Join(together(goroutines+1, func(i int) (err error) {
			if i == goroutines {
				return w.runOn(rank, steps...)
			}
			for round := 0; round < rounds && err == nil; round++ {
				err = w.exchangeOn(rank, byTag[i][round])
			}
			return err
		})...)
	})
}
