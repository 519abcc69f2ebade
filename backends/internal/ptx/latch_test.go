package ptx

import (
	"bytes"
	"encoding/binary"
	"errors"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"lccl/internal/cuda"
)

func TestALatchFillsExactlyItsRunsAndOnlyAfterAFailure(t *testing.T) {
	b := newBench(t)
	const runs, stride = 2*MaxFills + 3, 101
	for word, fails := range map[uint64]bool{7: false, 8: false, Failed: true} {
		want := bytes.Repeat([]byte{0xa5}, runs*stride)
		memory, words := b.Upload(want), b.Upload(append(binary.LittleEndian.AppendUint64(nil, word), make([]byte, 16)...))
		var fills []Fill
		for i := range runs {
			if fills = append(fills, Fill{To: memory.Add(i * stride), Size: i, Byte: byte(i)}); fails {
				copy(want[i*stride:], bytes.Repeat([]byte{byte(i)}, i))
			}
		}
		latch := Latch{Word: words, Value: 7, Reached: words.Add(8), Count: words.Add(16)}
		b.Must(func() error { return errors.Join(b.kernels.Latch(b.stream, latch, fills), b.stream.Synchronize()) })
		if !bytes.Equal(b.Read(memory, len(want)), want) {
			t.Errorf("with the word %#x, the memory is wrong", word)
		}
		if reached, count := b.word(latch.Reached), b.word(latch.Count); reached != 1 || count != 1 {
			t.Errorf("with the word %#x, reached is %d and the count %d", word, reached, count)
		}
	}
}

// A host may be stopped for any time, so a latch that knows of a failure does not go on by itself.
func TestALatchThatFindsAFailureWaitsForTheHost(t *testing.T) {
	sound := Check{Label: 1, Sum: 2, ExpectedLabel: 1, ExpectedSum: 2, Source: 3}
	for name, c := range map[string]struct {
		stop   uint32
		check  Check
		source uint64
	}{
		"Stop":  {stop: 1, check: sound},
		"Label": {check: Check{Label: 5, ExpectedLabel: 1, Source: 4}, source: 4},
		"Sum":   {check: Check{Sum: 5, ExpectedSum: 2, Source: 4}, source: 4},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			b.flag().Store(c.stop)
			var word cuda.Pinned
			b.Must(func() (err error) { word, err = cuda.AllocPinned(8); return err })
			defer b.Must(word.Free)
			checks, err := binary.Append(nil, binary.LittleEndian, []Check{sound, c.check})
			require.NoError(t, err)
			output, report := b.Upload([]byte{1}), b.Upload(make([]byte, len(checks)/2))
			latch := Latch{Word: word.Pointer, Stop: b.stop.Pointer, Checks: b.Upload(checks), CheckCount: 2, Report: report}
			b.Must(func() error { return b.kernels.Latch(b.stream, latch, []Fill{{To: output, Size: 1, Byte: 9}}) })
			wentOn := b.Finishes(b.stream, 50*time.Millisecond)
			(*atomic.Uint64)(unsafe.Pointer(&word.Bytes[0])).Store(Failed)
			b.Must(b.stream.Synchronize)
			require.False(t, wentOn)
			require.Equal(t, []byte{9}, b.Read(output, 1))
			require.Equal(t, c.source, b.word(report.Add(32)))
		})
	}
}
