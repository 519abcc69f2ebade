package ptx

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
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
