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

func (w *wire) Borrow(header, payload []byte) (int, error) { return w.Write(header, payload) }
func (w *wire) Return(uint64, bool) bool                   { return true }
func (w *wire) Copied() int                                { return 0 }
func (w *wire) Ended() bool                                { return false }
func (w *wire) Connected() bool                            { return true }
func (w *wire) Unsent() int                                { return w.unsent.Len() }
func (w *wire) Unacknowledged() int                        { return w.unsent.Len() }
func (w *wire) Stats() Stats                               { return w.stats }

// A network has a rate for its link, and one for each flow, in bytes a tick.
type network struct {
	link, flow int
	distance   time.Duration // what its round trip has beyond a tick
	wires      []*wire
}

func (n *network) open(stripe int) Conn {
	for len(n.wires) <= stripe {
		stats := Stats{RoundTrip: tick + n.distance, LeastRoundTrip: tick + n.distance}
		n.wires = append(n.wires, &wire{random: rand.New(rand.NewPCG(1, uint64(len(n.wires)))), stats: stats})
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
	from, to := New(Limits{Stripes: most}, n.open), New(Limits{Stripes: most}, n.open)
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
				_, err := writer.Step(from, nil)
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
		"a flow has a quarter":    {64 * K, 16 * K, Most, 512 * K, 8},
		"a flow has a sixteenth":  {64 * K, 4 * K, Most, 300 * K, 16},
		"few are allowed":         {64 * K, 4 * K, 3, 512 * K, 3},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := (&network{link: c.link, flow: c.flow}).carry(t, c.most, 32<<20, c.length).width
				if w.state == trying {
					w.count = w.other
				}
				assert.Equal(t, c.want, w.count)
			})
		})
	}
}

func TestAFarStreamKeepsItsFirstStripesThoughOneFillsTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{link: 64 << 10, flow: 64 << 10, distance: 30 * time.Millisecond}
		w := n.carry(t, Most, 4<<20, 256<<10).width
		assert.Equal(t, steady, w.state)
		assert.Equal(t, 8, w.count)
	})
}

func TestSmallMessagesKeepOneConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{link: 64 << 10, flow: 4 << 10, distance: 30 * time.Millisecond}
		n.carry(t, Most, 1<<20, 4<<10)
		assert.Len(t, n.wires, 1)
	})
}

func FuzzRead(f *testing.F) {
	f.Add([]byte{1, 0, 0, 0, 'a', 2, 0, 0x10, 1, 'b', 'c'})
	f.Add([]byte{0, 0, 0, 0})
	f.Add([]byte{255, 255, 255, 255, 'a'})
	f.Fuzz(func(t *testing.T, data []byte) {
		n := new(network)
		s := New(Limits{Stripes: Most}, n.open)
		n.wires[0].arrived.Write(data)
		total := 0
		for {
			read, err := s.Read(make([]byte, 16))
			require.NoError(t, err, "any bytes are some frames")
			if total += read; read == 0 {
				break
			}
		}
		assert.LessOrEqual(t, total, max(len(data)-headerSize, 0))
		assert.LessOrEqual(t, len(n.wires), Most)
	})
}

// A path is a connection that delivers nothing, and reports the round trip that it is told to.
type path struct {
	wire
	onItsWay int
}

func (p *path) Write(header, payload []byte) (int, error) {
	p.onItsWay += len(header) + len(payload)
	return len(header) + len(payload), nil
}

func (p *path) Unacknowledged() int { return p.onItsWay }

// Connected keeps the stream on its first stripe.
func (p *path) Connected() bool { return false }

func TestTheWindowFollowsTheQueueAndThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const least = 30 * time.Millisecond
		p := &path{wire: wire{random: rand.New(rand.NewPCG(1, 1))}}
		s, frame := New(Limits{Stripes: Most}, func(int) Conn { return p }), make([]byte, 64<<10)
		// fill has each round trip deliver a MiB, and returns the MiB that are then on their way.
		fill := func(roundTrip time.Duration, roundTrips int) int {
			p.stats = Stats{RoundTrip: roundTrip, LeastRoundTrip: least}
			for range roundTrips {
				time.Sleep(time.Second)
				p.onItsWay = max(p.onItsWay-1<<20, 0)
				for refusals := 0; refusals < 2; {
					if n, _ := s.Write(nil, frame); n == 0 {
						refusals++
						time.Sleep(RetryEvery)
					}
				}
				require.True(t, s.Throttled())
			}
			return p.onItsWay >> 20
		}
		assert.Equal(t, 4, fill(2*least, 5), "with a moderate queue")
		assert.Equal(t, 63, fill(least, 30), "with none")
		assert.Equal(t, 2, fill(5*least, 80), "with a long one")

		p.arrived.Write([]byte{0xff, 0xff, 0, 10 << 20 / windowUnit, 'a'})
		for n := 0; n == 0; {
			n, _ = s.Read(make([]byte, 1))
		}
		assert.Equal(t, 10, fill(2*least, 1), "while the peer sends with a larger window")
		assert.Equal(t, 2, fill(2*least, 10), "once it has stopped")
	})
}
