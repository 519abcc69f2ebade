package main

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// arrivals sends packets all at once, and returns the milliseconds at which each arrives, or -1.
func arrivals(s shape, packets ...packet) []float64 {
	f, times := newFabric(s, 3), slices.Repeat([]float64{-1}, len(packets))
	for i := range packets {
		f.accept(&packets[i], 0)
	}
	for now, ok := f.next(); ok; now, ok = f.next() {
		if p := f.arrival(now); p != nil {
			times[p.number-1] = float64(now) / float64(time.Millisecond)
		}
	}
	return times
}

func TestPacketsArriveWhenTheShapeSays(t *testing.T) {
	// Each of these takes 1 ms at 100 Mbit/s.
	data := func(from, to int, connection byte) packet {
		return packet{header: header{flow: flow{connection}, wireSize: 12500}, from: from, to: to}
	}
	a, b, ack := data(0, 1, 'a'), data(0, 1, 'b'), packet{header: header{bareACK: true}, to: 1}
	plain := shape{rate: 100, roundTrip: 20 * time.Millisecond}
	limited := shape{rate: 100, flowRate: 25, roundTrip: 20 * time.Millisecond}

	assert.Equal(t, []float64{11, 12, 13}, arrivals(plain, a, a, b), "one link")
	assert.Equal(t, []float64{11, 11}, arrivals(plain, a, data(1, 0, 'c')), "both directions")
	assert.Equal(t, []float64{11, 12}, arrivals(plain, a, data(0, 2, 'c')), "one sender")
	assert.Equal(t, []float64{11, 12}, arrivals(plain, a, data(2, 1, 'c')), "one receiver")
	assert.Equal(t, []float64{11, 12, 10}, arrivals(plain, a, a, ack), "an acknowledgement")
	assert.Equal(t, []float64{11, 15, 19, 12, 16}, arrivals(limited, a, a, a, b, b), "a limit for each flow")
	assert.Equal(t, []float64{2011, -1}, arrivals(plain, slices.Repeat([]packet{a}, 2002)...)[2000:], "a full queue")
}

// segment returns a TCP packet from 1.2.3.4:5 to 6.7.8.9:10, with 52 bytes of headers.
func segment(payload int, segmentSize uint16, flags byte) []byte {
	data := make([]byte, 10+52+payload)
	binary.NativeEndian.PutUint16(data[4:], segmentSize)
	ip, tcp := data[10:], data[30:]
	ip[0], ip[9] = 0x45, 6
	copy(ip[12:], []byte{1, 2, 3, 4, 6, 7, 8, 9, 0, 5, 0, 10})
	tcp[12], tcp[13] = 8<<4, flags
	return data
}

func TestHeadersAreRead(t *testing.T) {
	const ack, fin = 0x10, 0x01
	for _, c := range []struct {
		data     []byte
		wireSize int
		bareACK  bool
	}{
		{segment(0, 0, ack), 90, true},
		{segment(0, 0, ack|fin), 90, false},
		{segment(1000, 0, ack), 1090, false},
		{segment(3000, 1000, ack), 3270, false},
		{segment(3001, 1000, ack), 3361, false},
	} {
		h, ok := parse(c.data)
		require.True(t, ok)
		assert.Equal(t, header{flow{1, 2, 3, 4, 6, 7, 8, 9, 0, 5, 0, 10}, [4]byte{6, 7, 8, 9}, c.wireSize, c.bareACK}, h)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(segment(100, 7, 0x10))
	f.Add(segment(0, 0, 0)[:45])
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, ok := parse(data); ok {
			assert.Greater(t, h.wireSize, len(data))
		}
	})
}

func TestBadJobsAreRefused(t *testing.T) {
	for cause, spoil := range map[string]func(*job){
		"no command":        func(j *job) { j.command = nil },
		"1 to 254 hosts":    func(j *job) { j.hosts = 255 },
		"one rank on each":  func(j *job) { j.ranksPerHost = 0 },
		"a rate must":       func(j *job) { j.rate = math.NaN() },
		"at least 1 Mbit/s": func(j *job) { j.flowRate = -1 },
		"is negative":       func(j *job) { j.roundTrip = -1 },
	} {
		j := job{shape{rate: 1}, 2, 1, []string{"true"}}
		spoil(&j)
		assert.ErrorContains(t, j.run(t.Context()), cause)
	}
}
