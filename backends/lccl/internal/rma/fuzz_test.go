package rma

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"lccl/backends"
)

const (
	testFrame = 32
	guarded   = 16 // bytes on each side of a buffer
)

// wire spells out a frame, by the layout and not by the product's encoder.
func wire(kind, dtype, update byte, window, signal, size uint32, offset, value uint64, payload ...byte) []byte {
	b, _ := binary.Append([]byte{kind, dtype, update, 0}, binary.LittleEndian, struct {
		Window, Signal, Size uint32
		Offset, Value        uint64
	}{window, signal, size, offset, value})
	return append(b, payload...)
}

// A model is a target with window 1 of 12 int32 and 2 signals, written apart from the real one.
type model struct {
	memory, answers []byte
	signals         [2]uint64
	refused         bool
}

func (m *model) serve(stream []byte) {
	for m.answers = []byte{0}; len(stream) >= 32 && !m.refused; {
		var f struct {
			Kind, DType, Update, _ byte
			Window, Signal, Size   uint32
			Offset, Value          uint64
		}
		n, _ := binary.Decode(stream, binary.LittleEndian, &f)
		if stream = stream[n:]; f.Kind == 3 {
			m.answers = append(m.answers, 0)
			continue
		}
		if m.refused = f.Kind == 0 || f.Kind > 3 || f.Size > testFrame || f.Update > 2; m.refused || f.Kind == 1 && len(stream) < int(f.Size) {
			return
		}
		m.refused = f.Window != 1 || f.DType != byte(backends.Int32) || f.Offset%4 != 0 || f.Size%4 != 0 ||
			f.Offset > 48 || f.Offset+uint64(f.Size) > 48 || f.Update != 0 && f.Signal > 1
		if m.refused {
			return
		}
		if span := m.memory[guarded+f.Offset:][:f.Size]; f.Kind == 1 {
			stream = stream[copy(span, stream):]
		} else {
			m.answers = append(m.answers, span...)
		}
		if f.Update != 0 {
			m.signals[f.Signal] = m.signals[f.Signal]*uint64(f.Update-1) + f.Value
		}
	}
}

func FuzzTarget(f *testing.F) {
	const i32 = byte(backends.Int32)
	good := slices.Concat(wire(1, i32, 2, 1, 1, 4, 44, 7, 1, 2, 3, 4), wire(2, i32, 0, 1, 0, 32, 16, 0), wire(3, 0, 0, 0, 0, 0, 0, 0))
	for _, next := range [][]byte{
		nil, good, good[:33], wire(1, i32, 1, 1, 0, 0, 48, 9),
		wire(2, i32, 0, 1, 0, 4, 48, 0), wire(2, i32, 0, 1, 0, 8, 1<<64-4, 0), wire(2, i32, 0, 1, 0, 4, 2, 0), // outside, or astride
		wire(1, i32, 0, 1, 0, 1<<32-1, 0, 0), wire(1, i32, 0, 1, 0, 8, 44, 0, make([]byte, 8)...),
		wire(1, i32, 1, 1, 2, 0, 0, 0), wire(1, i32, 3, 1, 0, 0, 0, 0), // no such signal, or update
		wire(1, i32, 0, 2, 0, 4, 0, 0, 1, 2, 3, 4), wire(2, i32, 0, 3, 0, 4, 0, 0), // a window that is freed, or never was
		wire(2, byte(backends.Float32), 0, 1, 0, 4, 0, 0), wire(9, i32, 0, 1, 0, 0, 0, 0),
	} {
		f.Add(slices.Concat(good, next))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		want := model{memory: bytes.Repeat([]byte{0xA5}, 48+2*guarded)}
		memory := slices.Clone(want.memory)
		want.serve(stream)

		x, spec := New(nil, 0, 2, Sizes{Frame: testFrame}), backends.WindowSpec{DType: backends.Int32, Count: 12, Signals: 2}
		var err error
		spec.Memory, err = backends.Bytes(memory[guarded:][:48], backends.Int32)
		require.NoError(t, err)
		w := x.Register(1, spec)
		x.Register(2, spec).Close()
		var answers bytes.Buffer
		server := target{exchange: x, origin: 1, in: bufio.NewReader(iotest.HalfReader(bytes.NewReader(stream))), out: &answers}
		err = server.serve()

		if fault, refused := errors.AsType[*backends.Fault](err); want.refused {
			require.True(t, refused, "%v", err)
			require.Contains(t, fault.Ranks, 1)
		} else {
			require.True(t, errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF), "%v", err)
		}
		require.Equal(t, want.memory, memory)
		require.Equal(t, want.answers, answers.Bytes())
		require.Equal(t, want.signals, [2]uint64{w.own.signals[0].Load(), w.own.signals[1].Load()})
		require.LessOrEqual(t, cap(server.scratch), 2*testFrame)
	})
}

type scripted struct {
	Conn
	answers io.Reader
}

func (s scripted) Read(dst []byte) (int, error) { return s.answers.Read(dst) }

// FuzzOrigin answers a get of 24 bytes, then a flush, with any bytes in any pieces.
func FuzzOrigin(f *testing.F) {
	for _, size := range []int{0, 7, 24, 25, 26, 100} {
		f.Add(bytes.Repeat([]byte{1, 2, 3}, size)[:size], size%2 == 1)
	}
	f.Fuzz(func(t *testing.T, stream []byte, trickle bool) {
		o, memory := newOrigin(New(nil, 0, 2, Sizes{Frame: 2 * testFrame}), 1), make([]byte, 24+2*guarded)
		out, err := backends.Bytes(memory[guarded:][:24], backends.Int64)
		require.NoError(t, err)
		o.connected, o.unflushed = true, true
		get := o.start(&Window{dtype: backends.Int64}, &backends.Op{Kind: backends.Get, Out: out, Access: new(backends.Access)})
		flush := o.flush()
		var answers io.Reader = bytes.NewReader(stream)
		if trickle {
			answers = iotest.OneByteReader(answers)
		}
		err = o.readAnswers(scripted{answers: answers})

		require.Equal(t, len(stream) > 25, errors.Is(err, backends.ErrMismatch), "%v", err)
		require.Equal(t, [2]bool{len(stream) >= 24, len(stream) >= 25}, [2]bool{get.(*request).done, flush.done})
		want := make([]byte, len(memory))
		copy(want[guarded:], stream[:min(len(stream), 24)/8*8])
		require.Equal(t, want, memory)
	})
}
