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
	"lccl/internal/clock"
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
	"OneStreamHoldsUpNoOther":             independence,
	"WhatALeaverSentArrives":              leaving,
	"WakeEndsAWait":                       waking,
	"OtherTagsWorkAfterACancel":           cancelling,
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

// progress reports whether t is done within patience.
func progress(e transport.Endpoint, t *transport.Transfer, patience time.Duration) (bool, error) {
	for p := spin.For(patience, false); !t.Done(); {
		if _, err := e.Progress(&p); err != nil {
			return false, err
		}
		if p.Left(clock.Now()) <= 0 {
			break
		}
	}
	return t.Done(), t.Err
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
			var all transport.Transfer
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
					e.Send(peer, 0, piece, &all)
				}
				for _, piece := range cut(random, in) {
					e.Recv(peer, 0, piece, &all)
				}
				got[peer] = in
			}
			finish(t, e, &all)
			assert.Empty(t, e.Awaited(&all))
			for peer, in := range got {
				flat := make([]byte, in.Size())
				in.Load(flat, 0)
				assert.True(t, bytes.Equal(message(peer, rank, len(flat)), flat), "from rank %d to rank %d", peer, rank)
			}
		})
	}
	running.Wait()
}

// exchange sends a short message from one rank to another, and checks it.
func exchange(t *testing.T, w World, from, to int, tag transport.Tag) {
	var sent, received transport.Transfer
	var running sync.WaitGroup
	running.Go(func() {
		w.Endpoints[from].Send(to, tag, backends.Slice(message(from, to, 8)), &sent)
		finish(t, w.Endpoints[from], &sent)
	})
	got := make([]byte, 8)
	w.Endpoints[to].Recv(from, tag, backends.Slice(got), &received)
	finish(t, w.Endpoints[to], &received)
	running.Wait()
	assert.Equal(t, message(from, to, 8), got)
	assert.Equal(t, from, received.Last)
}

// clog posts on rank 0 more than rank 1, which reads nothing, can buffer, and a receive that it never answers.
func clog(w World, t *transport.Transfer) {
	w.Endpoints[0].Send(1, 0, backends.Slice(make([]byte, large)), t)
	w.Endpoints[0].Recv(1, 0, backends.Slice(make([]byte, 8)), t)
}

func independence(t *testing.T, w World) {
	var stuck transport.Transfer
	clog(w, &stuck)
	exchange(t, w, 2, 0, 0)
	exchange(t, w, 1, 0, 1)
	exchange(t, w, 0, 1, transport.Tags-1)
	for _, patience := range []time.Duration{0, 100 * time.Millisecond} {
		done, err := progress(w.Endpoints[0], &stuck, patience)
		require.NoError(t, err)
		assert.False(t, done)
	}
	assert.Equal(t, []int{1}, w.Endpoints[0].Awaited(&stuck))
}

func cancelling(t *testing.T, w World) {
	var stuck transport.Transfer
	clog(w, &stuck)
	exchange(t, w, 1, 0, 1)
	w.Endpoints[0].Cancel()
	assert.Empty(t, w.Endpoints[0].Awaited(&stuck))
	exchange(t, w, 1, 0, 1)
	exchange(t, w, 0, 1, 2)
}

func leaving(t *testing.T, w World) {
	got := make([]byte, 1000)
	var sent, received, never, other transport.Transfer
	w.Endpoints[0].Recv(1, 0, backends.Slice(got), &received)
	w.Endpoints[0].Recv(1, 0, backends.Slice(make([]byte, 1)), &never)
	w.Endpoints[0].Recv(2, 0, backends.Slice(make([]byte, 1)), &other)
	w.Endpoints[1].Send(0, 0, backends.Slice(message(1, 0, len(got))), &sent)
	finish(t, w.Endpoints[1], &sent)
	w.Leave(1)

	finish(t, w.Endpoints[0], &received)
	assert.Equal(t, message(1, 0, len(got)), got)
	_, err := progress(w.Endpoints[0], &never, hang)
	assert.Equal(t, &transport.LeftError{Peer: 1}, err)
	assert.False(t, other.Done())
}

func waking(t *testing.T, w World) {
	e, p := w.Endpoints[0], spin.For(hang, false)
	defer time.AfterFunc(20*time.Millisecond, e.Wake).Stop()
	ended, err := e.Progress(&p)
	require.NoError(t, err)
	assert.False(t, ended)
	assert.Positive(t, p.Left(clock.Now()))
}

func failure(t *testing.T, w World) {
	cause := errors.New("the group has failed")
	var never transport.Transfer
	w.Endpoints[0].Recv(1, 0, backends.Slice(make([]byte, 1)), &never)
	defer time.AfterFunc(50*time.Millisecond, func() { w.Fail(0, cause) }).Stop()
	_, err := progress(w.Endpoints[0], &never, hang)
	assert.ErrorIs(t, err, cause)
}
