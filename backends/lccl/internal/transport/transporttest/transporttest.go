// Package transporttest is the suite that every [transport.Endpoint] passes.
package transporttest

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
)

// A World is some ranks that can reach each other.
type World struct {
	Endpoints []transport.Endpoint
	// Leave has a rank leave in good order.
	Leave func(rank int)
	// Fail fails a rank's group.
	Fail func(rank int, cause error)
}

// Cases are the suite's tests, by name. Each is given a World of Ranks that no other has used.
var Cases = map[string]func(*testing.T, World){
	"StreamsArriveWholeHoweverTheyAreCut": streams,
	"OnePeerHoldsUpNoOther":               independence,
	"WhatALeaverSentArrives":              leaving,
	"AFailureEndsAWait":                   failure,
}

// Ranks is the size of a World.
const Ranks = 3

const (
	// hang bounds waits that should end at once, on a busy machine.
	hang = 30 * time.Second
	// large is more than a socket holds.
	large = 12 << 20
)

func progress(e transport.Endpoint, t *transport.Transfer, patience time.Duration) (bool, error) {
	p := spin.For(patience, false)
	return e.Progress(t, &p)
}

func finish(t *testing.T, e transport.Endpoint, transfer *transport.Transfer) {
	t.Helper()
	done, err := progress(e, transfer, hang)
	assert.NoError(t, err)
	assert.True(t, done)
}

func message(from, to, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(from), byte(to)}).Read(data)
	return data
}

// cut returns b in pieces of random sizes, some tiny and some empty.
func cut(random *rand.Rand, b backends.Buffer) (pieces []backends.Buffer) {
	for offset := 0; offset < b.Size(); {
		n := min([]int{0, random.IntN(64), random.IntN(b.Size() / 4)}[random.IntN(3)], b.Size()-offset)
		pieces, offset = append(pieces, b.Section(offset, n)), offset+n
	}
	return pieces
}

func everyOtherByte(t *testing.T, data []byte) backends.Buffer {
	b, err := backends.Strided(make([]byte, 2*len(data)), backends.Uint8, []int{len(data)}, []int{2})
	assert.NoError(t, err)
	b.Store(data, 0)
	return b
}

// streams has all ranks send to each other at once. Ranks 0 and 1 swap more than can be buffered, and 2 has strides.
func streams(t *testing.T, w World) {
	var running sync.WaitGroup
	for rank, e := range w.Endpoints {
		running.Go(func() {
			random, got := rand.New(rand.NewPCG(1, uint64(rank))), map[int]backends.Buffer{}
			for peer := range Ranks {
				if peer == rank {
					continue
				}
				size := 100_000
				if rank+peer == 1 {
					size = large
				}
				out, in := backends.Slice(message(rank, peer, size)), backends.Slice(make([]byte, size))
				if rank == 2 {
					out, in = everyOtherByte(t, out.Flat()), everyOtherByte(t, in.Flat())
				}
				for _, piece := range cut(random, out) {
					e.Send(peer, piece)
				}
				for _, piece := range cut(random, in) {
					e.Recv(peer, piece, nil)
				}
				got[peer] = in
			}
			finish(t, e, nil)
			assert.Empty(t, e.Awaited())
			for peer, in := range got {
				flat := make([]byte, in.Size())
				in.Load(flat, 0)
				assert.True(t, bytes.Equal(message(peer, rank, len(flat)), flat), "from rank %d to rank %d", peer, rank)
			}
		})
	}
	running.Wait()
}

func independence(t *testing.T, w World) {
	e, got := w.Endpoints[0], make([]byte, 8)
	var fromSilent, fromPrompt transport.Transfer
	e.Send(1, backends.Slice(make([]byte, large)))
	e.Recv(1, backends.Slice(make([]byte, 8)), &fromSilent)
	e.Recv(2, backends.Slice(got), &fromPrompt)
	assert.Equal(t, []int{1, 2}, e.Awaited())
	var running sync.WaitGroup
	running.Go(func() {
		w.Endpoints[2].Send(0, backends.Slice(message(2, 0, 8)))
		finish(t, w.Endpoints[2], nil)
	})
	finish(t, e, &fromPrompt)
	running.Wait()
	assert.Equal(t, message(2, 0, 8), got)

	for _, patience := range []time.Duration{0, 300 * time.Millisecond} {
		done, err := progress(e, &fromSilent, patience)
		require.NoError(t, err)
		assert.False(t, done || fromSilent.Done())
	}
	assert.Equal(t, []int{1}, e.Awaited())
	assert.Equal(t, 1, e.Laggard())
}

func leaving(t *testing.T, w World) {
	got := make([]byte, 1000)
	var sent transport.Transfer
	w.Endpoints[0].Recv(1, backends.Slice(got), &sent)
	w.Endpoints[0].Recv(1, backends.Slice(make([]byte, 1)), nil)
	w.Endpoints[1].Send(0, backends.Slice(message(1, 0, len(got))))
	finish(t, w.Endpoints[1], nil)
	w.Leave(1)

	finish(t, w.Endpoints[0], &sent)
	assert.Equal(t, message(1, 0, len(got)), got)
	_, err := progress(w.Endpoints[0], nil, hang)
	assert.Equal(t, &transport.LeftError{Peer: 1}, err)
}

func failure(t *testing.T, w World) {
	cause := errors.New("the group has failed")
	w.Endpoints[0].Recv(1, backends.Slice(make([]byte, 1)), nil)
	defer time.AfterFunc(50*time.Millisecond, func() { w.Fail(0, cause) }).Stop()
	_, err := progress(w.Endpoints[0], nil, hang)
	assert.ErrorIs(t, err, cause)
}
