package stripe

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/transport/stream"
)

// A wire is one direction of a connection. Bytes that are written wait in its buffer until a tick carries them.
type wire struct {
	random          *rand.Rand
	unsent, arrived bytes.Buffer
	stats           Stats
}

const (
	sendBuffer = 256 << 10
	tick       = time.Millisecond
)

func (w *wire) Write(header, payload []byte) (int, error) {
	n := min(len(header)+len(payload), sendBuffer-w.unsent.Len())
	if w.random.IntN(4) == 0 {
		n = min(n, w.random.IntN(12))
	}
	w.unsent.Write(header[:min(n, len(header))])
	w.unsent.Write(payload[:max(n-len(header), 0)])
	return n, nil
}

func (w *wire) Read(dst []byte) (int, error) {
	if w.random.IntN(4) == 0 {
		dst = dst[:min(len(dst), 1+w.random.IntN(3))]
	}
	return copy(dst, w.arrived.Next(len(dst))), nil
}

func (w *wire) Ended() bool     { return false }
func (w *wire) Connected() bool { return true }
func (w *wire) Unsent() int     { return w.unsent.Len() }
func (w *wire) Stats() Stats    { return w.stats }

// A network has a rate for its link, and one for each flow, in bytes a tick.
type network struct {
	link, flow int
	wires      []*wire
}

func (n *network) open(stripe int) Conn {
	for len(n.wires) <= stripe {
		n.wires = append(n.wires, &wire{random: rand.New(rand.NewPCG(1, uint64(len(n.wires))))})
	}
	return n.wires[stripe]
}

func (n *network) tick() {
	time.Sleep(tick)
	var busy []*wire
	for _, w := range n.wires {
		if w.unsent.Len() > 0 {
			busy = append(busy, w)
		}
	}
	for _, w := range busy {
		carried, _ := w.arrived.Write(w.unsent.Next(min(n.flow, n.link/len(busy))))
		w.stats.Acknowledged += uint64(carried)
		w.stats.Busy += tick
	}
}

// carry sends size bytes in messages of at most that length, checks them, and returns the sender.
func (n *network) carry(t *testing.T, most, size, length int) *Stream {
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	from, to := New(1, most, n.open), New(0, most, n.open)
	var writer stream.Writer
	var reader stream.Reader
	reader.Reset(backends.Slice(got))
	for rest := sent; !reader.Done(); n.tick() {
		for range 64 {
			if writer.Done() && len(rest) > 0 {
				message := rest[:min(length, len(rest))]
				writer.Reset(message[:min(28, len(message))], backends.Slice(message[min(28, len(message)):]))
				rest = rest[len(message):]
			}
			if !writer.Done() {
				_, err := writer.Step(from)
				require.NoError(t, err)
			}
			if !reader.Done() {
				_, err := reader.Step(to)
				require.NoError(t, err)
			}
		}
	}
	require.True(t, bytes.Equal(sent, got))
	return from
}

func TestAStreamKeepsTheStripesThatHelp(t *testing.T) {
	const K = 1 << 10
	for name, c := range map[string]struct{ link, flow, most, length, want int }{
		"one flow fills the link": {64 * K, 64 * K, Most, 512 * K, 1},
		"a flow has a quarter":    {64 * K, 16 * K, Most, 512 * K, 4},
		"a flow has a sixteenth":  {64 * K, 4 * K, Most, 300 * K, 16},
		"few are allowed":         {64 * K, 4 * K, 3, 512 * K, 3},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := (&network{link: c.link, flow: c.flow}).carry(t, c.most, 16<<20, c.length).width
				if w.state == trying {
					w.count = w.other
				}
				assert.Equal(t, c.want, w.count)
			})
		})
	}
}

func TestSmallMessagesKeepOneConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{link: 64 << 10, flow: 4 << 10}
		n.carry(t, Most, 1<<20, 4<<10)
		assert.Len(t, n.wires, 1)
	})
}

func FuzzRead(f *testing.F) {
	f.Add([]byte{1, 0, 0, 0, 'a', 2, 0, 0, 1, 'b', 'c'})
	f.Add([]byte{0, 0, 0, 0})
	f.Add([]byte{1, 0, 0, Most, 'a'})
	f.Fuzz(func(t *testing.T, data []byte) {
		n := new(network)
		s := New(7, Most, n.open)
		n.wires[0].arrived.Write(data)
		total := 0
		for {
			read, err := s.Read(make([]byte, 16))
			if total += read; err != nil {
				assert.ErrorContains(t, err, "rank 7 broke the protocol")
			}
			if read == 0 {
				break
			}
		}
		assert.LessOrEqual(t, total, max(len(data)-headerSize, 0))
		assert.LessOrEqual(t, len(n.wires), Most)
	})
}
