package devwindow_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
	"lccl/backends/lccl/internal/device/devwindow"
	"lccl/internal/cuda"
	"lccl/internal/gpusim"
)

var (
	symmetric backends.Buffer
	// mixed has ranks that share a process, and ranks that do not.
	mixed = placement{processes: []int{0, 0, 1}}
	pair  = placement{processes: []int{0, 1}}
)

func noise(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

func (r *rank) assertFault(err, class error, ranks []int, words string) {
	r.t.Helper()
	assert.ErrorIs(r.t, err, class)
	assert.ErrorContains(r.t, err, words)
	if fault, ok := errors.AsType[*backends.Fault](err); assert.True(r.t, ok) {
		assert.Equal(r.t, ranks, fault.Ranks)
	}
}

// exportable returns size bytes of zeros in the middle of an allocation, as torch's are.
func (r *rank) exportable(size int) backends.Buffer {
	const margin = 512
	var base cuda.Pointer
	r.gpu.Must(func() (err error) {
		base, err = cuda.Alloc(size + 2*margin)
		return err
	})
	r.t.Cleanup(func() { r.gpu.Must(func() error { return cuda.Free(base) }) })
	r.gpu.Write(base, make([]byte, size+2*margin))
	return r.buffer(base.Add(margin+r.Rank()), size)
}

func TestPutsGetsAndViews(t *testing.T) {
	const part = 1001
	mixed.run(t, func(r *rank) {
		me, size := r.Rank(), part*r.Size()
		for _, memory := range []backends.Buffer{symmetric, r.exportable(size)} {
			w := r.window(size, memory)
			if memory.OnDevice() {
				assert.Equal(t, addressOf(memory), addressOf(r.view(w, me)))
			}
			assert.Equal(t, make([]byte, size), r.read(r.view(w, me)))
			r.barrier()
			for peer := range r.Size() {
				r.must(r.do(put(w, peer, me*part, r.upload(noise(10*me+peer, part)))))
				r.must(r.do(put(w, peer, size, r.upload(nil))))
			}
			r.must(r.do(backends.Op{Kind: backends.Quiet, Access: &backends.Access{Window: w}}))
			r.barrier()
			for peer := range r.Size() {
				want := slices.Concat(noise(peer, part), noise(10+peer, part), noise(20+peer, part))
				assert.Equal(t, want, r.read(r.view(w, peer)))
				got := r.upload(make([]byte, size-10))
				r.must(r.do(get(w, peer, 3, got)))
				assert.Equal(t, want[3:size-7], r.read(got))
			}
			r.barrier()
		}
	})
}

func TestABufferMayOverlapItsTarget(t *testing.T) {
	placement{processes: []int{0}}.run(t, func(r *rank) {
		const size, shift = 5000, 48
		w, want := r.window(size, symmetric), noise(1, size)
		own := r.view(w, 0)
		r.gpu.Write(addressOf(own), want)
		r.must(r.do(put(w, 0, shift, own.Section(0, size-shift))))
		copy(want[shift:], want)
		assert.Equal(t, want, r.read(own))
	})
}

// Each rank passes data round a ring, and puts all its rounds on its stream before it waits for any.
func TestASignalIsNeverSeenBeforeItsData(t *testing.T) {
	const rounds, size, filled, emptied = 200, 4099, 0, 1
	placement{processes: []int{0, 1, 2}, sharedGPU: true}.run(t, func(r *rank) {
		me := r.Rank()
		next, previous := (me+1)%r.Size(), (me+2)%r.Size()
		w := r.window(size, symmetric)
		sent, seen := r.upload(noise(me, rounds*size)), r.upload(make([]byte, rounds*size))
		var waits []func() error
		launch := func(op backends.Op) { waits = append(waits, r.launch(op)) }
		for k := range rounds {
			launch(await(w, next, emptied, uint64(k)))
			if data := put(w, next, 0, sent.Section(k*size, size)); k%2 == 0 {
				data.Access.Signal, data.Access.Update, data.Access.Value = filled, backends.Set, uint64(k+1)
				launch(data)
			} else {
				launch(data)
				launch(backends.Op{Kind: backends.Fence, Access: &backends.Access{Window: w}})
				launch(signal(w, next, filled, backends.Add, 1))
			}
			launch(await(w, previous, filled, uint64(k+1)))
			launch(get(w, me, 0, seen.Section(k*size, size)))
			launch(signal(w, previous, emptied, backends.Add, 1))
		}
		for _, wait := range waits {
			r.must(wait())
		}
		assert.True(t, bytes.Equal(noise(previous, rounds*size), r.read(seen)))
		r.barrier()
	})
}

func TestADeadPeerEndsAWait(t *testing.T) {
	placement{processes: []int{0, 1, 2}, killed: 3}.run(t, func(r *rank) {
		w := r.window(8, symmetric)
		if r.Rank() == 2 {
			r.must(r.do(await(w, 0, 0, 1)))
			r.must(r.do(await(w, 1, 1, 1)))
			self, _ := os.FindProcess(os.Getpid())
			r.must(self.Kill())
			time.Sleep(patience)
		}
		signalled, waited := r.launch(signal(w, 2, r.Rank(), backends.Set, 1)), r.launch(await(w, 2, 0, 1))
		_ = signalled() // the death may overtake it
		r.assertFault(waited(), backends.ErrDied, []int{2}, "rank 2 died")
		r.gpu.Must(r.stream.Synchronize)
	})
}

// awaitRank1 keeps rank 0 from failing the group before rank 1 has its window.
func (r *rank) awaitRank1(w backends.Window) {
	if r.Rank() == 0 {
		r.must(r.do(await(w, 1, 1, 1)))
	} else {
		_ = r.do(signal(w, 0, 1, backends.Set, 1)) // the failure may overtake it
	}
}

func TestAbortEndsAWaitAndSkipsWhatFollows(t *testing.T) {
	pair.run(t, func(r *rank) {
		w := r.window(8, symmetric)
		r.awaitRank1(w)
		peer := 1 - r.Rank()
		waited := r.launch(await(w, peer, 0, 1))
		wrote := r.launch(put(w, r.Rank(), 0, r.upload(noise(1, 8))))
		if r.Rank() == 0 {
			time.Sleep(50 * time.Millisecond) // lets the kernels start
			r.Abort(errors.New("enough"))
		}
		assert.ErrorContains(t, waited(), "enough")
		assert.ErrorContains(t, wrote(), "enough")
		r.gpu.Must(r.stream.Synchronize)
		assert.Equal(t, make([]byte, 8), r.read(r.view(w, r.Rank())))
	})
}

func TestAWaitThatHasTimedOutHoldsItsStreamUntilThatIsKnown(t *testing.T) {
	devwindow.Hurry(t)
	pair.run(t, func(r *rank) {
		w := r.window(0, symmetric)
		r.awaitRank1(w)
		op := await(w, 1-r.Rank(), 0, 1)
		if r.Rank() == 0 {
			op.Launch = &backends.Launch{Timeout: 20 * time.Millisecond}
		}
		waited := r.launch(op)
		if r.Rank() == 0 {
			assert.False(t, r.gpu.Finishes(r.stream, 500*time.Millisecond), "the stream has gone on, and the group knows of no failure")
		}
		r.assertFault(waited(), backends.ErrTimeout, []int{1}, "rank 0 waited for a signal from rank 1")
		r.gpu.Must(r.stream.Synchronize)
	})
}

func TestAReleasedWindowRefusesItsPeers(t *testing.T) {
	pair.run(t, func(r *rank) {
		memory := r.exportable(8)
		w, other := r.window(8, memory), r.window(0, symmetric)
		op := put(w, 1, 0, r.upload(noise(1, 8)))
		if r.Rank() == 1 {
			w.Release()
			op = await(other, 0, 0, 1)
		}
		r.awaitRank1(other)
		r.assertFault(r.do(op), backends.ErrMismatch, []int{1}, "rank 1 has freed the window that rank 0 used")
		assert.Equal(t, make([]byte, 8), r.read(memory))
	})
}

// withFreedTarget runs origin on rank 0, with a window that rank 1 has freed. Rank 1 must then hear of a mismatch.
func withFreedTarget(t *testing.T, origin func(*rank, backends.Window)) {
	pair.run(t, func(r *rank) {
		w, other := r.window(8, r.exportable(8)), r.window(0, symmetric)
		if r.Rank() == 1 {
			w.Release()
		}
		if r.awaitRank1(other); r.Rank() == 1 {
			assert.ErrorIs(t, r.do(await(other, 0, 0, 1)), backends.ErrMismatch)
			return
		}
		origin(r, w)
	})
}

// A process may be stopped for far longer than an operation's timeout.
func TestARefusedGetHoldsItsStreamUntilTheFailureIsKnown(t *testing.T) {
	devwindow.Hurry(t)
	withFreedTarget(t, func(r *rank, w backends.Window) {
		op, release := get(w, 1, 0, r.upload(make([]byte, 8))), r.gpu.Hold(r.stream) // so that the launch cannot see the refusal
		op.Launch = &backends.Launch{Timeout: time.Millisecond}
		got := r.launch(op)
		release()
		assert.False(t, r.gpu.Finishes(r.stream, 500*time.Millisecond), "the stream has gone on, and the group knows of no failure")
		assert.ErrorIs(t, got(), backends.ErrMismatch)
		r.gpu.Must(r.stream.Synchronize)
		assert.Equal(t, bytes.Repeat([]byte{0xFF}, 8), r.read(op.Out))
	})
}

func TestAViewOutlivesItsOwnersRelease(t *testing.T) {
	for name, p := range map[string]placement{"two processes": pair, "one process": {processes: []int{0, 0}}} {
		t.Run(name, func(t *testing.T) {
			p.run(t, func(r *rank) {
				w := r.window(100, symmetric)
				if r.Rank() == 0 {
					r.gpu.Write(addressOf(r.view(w, 0)), noise(1, 100))
					w.Release()
					time.Sleep(50 * time.Millisecond) // for what Release leaves to the background
				}
				r.barrier()
				if r.Rank() == 1 {
					assert.Equal(t, noise(1, 100), r.read(r.view(w, 0)))
				}
			})
		})
	}
}

func TestWhatCannotBeMappedIsRefusedOnAllRanks(t *testing.T) {
	for name, tc := range map[string]struct {
		placement
		prepare func(*rank, *backends.WindowSpec)
		culprit int
		words   string
	}{
		"another host": {placement{processes: []int{0, 0, 1}, apart: true}, nil, 2, "rank 2 is on another host"},
		"no peer access": {
			placement{processes: []int{0, 1}, env: []string{"GPUSIM_NO_PEER_ACCESS=1"}}, nil, 0, "rank 0 cannot map that of rank 1",
		},
		"too large": {pair, func(_ *rank, spec *backends.WindowSpec) { spec.Count = 1 << 50 }, 0, "rank 0 cannot allocate"},
		"memory from a pool": {pair, func(r *rank, spec *backends.WindowSpec) {
			if spec.Memory = r.exportable(8); r.Rank() == 1 {
				spec.Memory = r.upload(make([]byte, 8))
			}
		}, 1, "rank 1 has a buffer that is not from cudaMalloc"},
	} {
		t.Run(name, func(t *testing.T) {
			if tc.env != nil {
				gpusim.Need(t)
			}
			tc.run(t, func(r *rank) {
				spec := backends.WindowSpec{DType: backends.Uint8, Count: 8}
				if tc.prepare != nil {
					tc.prepare(r, &spec)
				}
				_, err := r.tryWindow(spec)
				r.assertFault(err, backends.ErrUnsupported, []int{tc.culprit}, tc.words)
				r.barrier()
			})
		})
	}
}

// In NVML's double, GPUs 0 and 1 have an NVLink, and GPU 2 has none.
func TestAddingNeedsNVLink(t *testing.T) {
	gpusim.Need(t)
	placement{processes: []int{0, 0, 0}, doubles: []gpusim.Double{gpusim.NVML}}.run(t, func(r *rank) {
		w := r.window(0, symmetric)
		if r.Rank() < 2 {
			// The failure below may overtake these.
			_ = r.do(signal(w, 0, 0, backends.Add, 2))
			if r.Rank() == 0 && r.do(await(w, backends.AnySource, 0, 4)) == nil {
				_ = r.do(signal(w, 2, 0, backends.Set, 1))
			}
			assert.ErrorContains(t, r.do(await(w, 2, 0, 5)), "rank 2 cannot add")
			return
		}
		r.must(r.do(await(w, 0, 0, 1)))
		r.assertFault(r.do(signal(w, 0, 0, backends.Add, 1)), backends.ErrUnsupported, []int{2},
			"rank 2 cannot add to a signal of rank 0: without NVLink")
	})
}
