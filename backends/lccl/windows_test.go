package lccl

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/backends/lccl/internal/tuning"
)

// The signals of a worker's window.
const (
	signalSent = iota
	signalSeen
	signals
)

// followOnWindow is follow for the orders that are about the worker's one window, of uint64s.
func (w *worker) followOnWindow(o order, r *reply) (err error) {
	switch o.Do {
	case "allocate", "register":
		spec := backends.WindowSpec{DType: backends.Uint64, Count: o.N, Signals: signals}
		if o.Do == "register" {
			spec.Memory = backends.Slice(make([]uint64, o.N))
		}
		w.window, err = w.comm.(backends.Windower).NewWindow(o.ctx, spec)
	case "release":
		w.window.Release()
	case "run rounds":
		return w.runRounds(uint64(o.N))
	case "wait for":
		return w.access(backends.Op{Kind: backends.WaitSignal, Peer: o.N}, backends.Access{Value: 1})
	case "fill": // all but the last word
		data := backends.Slice(slices.Repeat([]uint64{uint64(w.Rank) + 1}, len(w.words())-1))
		if err = w.access(backends.Op{Kind: backends.Put, Peer: o.N, In: data}, backends.Access{}); err == nil {
			err = w.access(backends.Op{Kind: backends.Quiet}, backends.Access{})
		}
	case "begin a get": // of the last word
		out, last := backends.Slice([]uint64{1}), &backends.Access{Window: w.window, Offset: 8 * (len(w.words()) - 1)}
		w.stalled, err = w.comm.Start(&backends.Op{Kind: backends.Get, DType: backends.Uint64, Peer: o.N, Out: out, Access: last})
		w.resume = func() error { return finishOp(w.stalled, nil) }
	case "add up":
		for _, word := range w.words() {
			r.N += int(word)
		}
	default:
		return fmt.Errorf("no such order: %q", o.Do)
	}
	return err
}

func (w *worker) access(op backends.Op, access backends.Access) error {
	access.Window, op.DType, op.Access = w.window, op.In.DType(), &access
	return finishOp(w.comm.Start(&op))
}

func (w *worker) words() []uint64 {
	b, _ := w.window.Memory(w.Rank)
	return unsafe.Slice((*uint64)(unsafe.Pointer(unsafe.SliceData(b.Flat()))), b.Len())
}

// In each round a rank fills a slot of the next one's window, which checks it the moment that it sees the signal.
const (
	rounds    = 100_000
	batch     = 10_000 // rounds in one order, which a slow machine must finish in time
	slots     = 256
	slotWords = 1024
)

// drawRound returns the words of a round, of which no other round has any.
func drawRound(rng *rand.Rand, round uint64, words []uint64) []uint64 {
	count := 1 + rng.IntN(24)
	if rng.IntN(100) == 0 {
		count = 1 + rng.IntN(slotWords)
	}
	salt := rng.Uint64()
	for i := range count {
		words[i] = (salt+uint64(i))<<20 | round
	}
	return words[:count]
}

func (w *worker) runRounds(seed uint64) error {
	defer func() { w.rounds += batch }()
	seed = seed*rounds + w.rounds
	var sending sync.WaitGroup
	var sendErr error
	sending.Go(func() {
		if sendErr = w.sendRounds(seed); sendErr != nil {
			w.comm.Abort(sendErr)
		}
	})
	err := w.checkRounds(seed)
	if err != nil {
		w.comm.Abort(err)
	}
	sending.Wait()
	return cmp.Or(err, sendErr, w.access(backends.Op{Kind: backends.Quiet}, backends.Access{}))
}

func (w *worker) sendRounds(seed uint64) (err error) {
	next, scratch := (w.Rank+1)%w.Size, make([]uint64, slotWords)
	contents, manners := rand.New(rand.NewPCG(seed, uint64(w.Rank))), rand.New(rand.NewPCG(^seed, uint64(w.Rank)))
	do := func(kind backends.Kind, words []uint64, access backends.Access) {
		op := backends.Op{Kind: kind, Peer: next}
		if kind == backends.Put {
			op.In = backends.Slice(words)
		}
		if err == nil {
			err = w.access(op, access)
		}
	}
	for round := w.rounds + 1; round <= w.rounds+batch && err == nil; round++ {
		if round > slots {
			do(backends.WaitSignal, nil, backends.Access{Signal: signalSeen, Value: round - slots})
		}
		words, slot := drawRound(contents, round, scratch), int(round%slots)*slotWords*8
		update := backends.Access{Offset: slot, Signal: signalSent, Update: backends.Set, Value: round}
		if manners.IntN(2) == 0 {
			update.Update, update.Value = backends.Add, 1
		}
		cut := manners.IntN(len(words)) * manners.IntN(2)
		do(backends.Put, words[cut:], backends.Access{Offset: slot + 8*cut})
		do(backends.Fence, nil, backends.Access{})
		if cut > 0 {
			do(backends.Put, words[:cut], update)
		} else {
			do(backends.Signal, nil, update)
		}
		do(backends.Fence, nil, backends.Access{})
	}
	return err
}

func (w *worker) checkRounds(seed uint64) error {
	last, memory, scratch := (w.Rank+w.Size-1)%w.Size, w.words(), make([]uint64, slotWords)
	contents := rand.New(rand.NewPCG(seed, uint64(last)))
	for round := w.rounds + 1; round <= w.rounds+batch; round++ {
		want := drawRound(contents, round, scratch)
		err := w.access(backends.Op{Kind: backends.WaitSignal, Peer: last}, backends.Access{Signal: signalSent, Value: round})
		if got := memory[round%slots*slotWords:][:len(want)]; err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("round %d: the signal came before its data: got %x, want %x", round, got, want)
		}
		if err == nil && round%(slots/4) == 0 {
			seen := backends.Access{Signal: signalSeen, Update: backends.Set, Value: round}
			err = errors.Join(
				w.access(backends.Op{Kind: backends.Fence}, backends.Access{}), w.access(backends.Op{Kind: backends.Signal, Peer: last}, seen))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// onEachPath runs a test on three connected processes, with the order that makes a window on that path.
func onEachPath(t *testing.T, test func(t *testing.T, j job, open string)) {
	for _, path := range []struct{ name, setting, open string }{
		{"mapped", "LCCL_TRANSPORT=shm", "allocate"}, {"unix", "LCCL_TRANSPORT=shm", "register"}, {"tcp", "LCCL_TRANSPORT=tcp", "allocate"},
	} {
		t.Run(path.name, func(t *testing.T) {
			j := startJob(t, path.setting, path.setting, path.setting)
			j.must(connectOrder)
			test(t, j, path.open)
		})
	}
}

func TestNoSignalComesBeforeItsData(t *testing.T) {
	seed, err := strconv.Atoi(cmp.Or(os.Getenv("BACKENDTEST_SEED"), "1"))
	require.NoError(t, err)
	onEachPath(t, func(_ *testing.T, j job, open string) {
		j.must(order{Do: open, N: slots * slotWords})
		batches := rounds / batch
		if open == "register" { // its frames are those of TCP
			batches = 1
		}
		for range batches {
			j.must(order{Do: "run rounds", N: seed})
		}
	})
}

func TestKilledRankEndsWaitsOnAWindow(t *testing.T) {
	onEachPath(t, func(t *testing.T, j job, open string) {
		j.must(order{Do: open, N: 8})
		j[0].must(order{Do: "fill", N: 1})
		j[0].tell(order{Do: "wait for", N: 1})
		j[2].tell(order{Do: "wait for", N: backends.AnySource})
		j[1].kill()
		assertLost(t, j[0].hear(), 1)
		assertLost(t, j[2].hear(), 1)
		assertLost(t, j[:1].do(order{Do: "fill", N: 1})[0], 1)
	})
}

func TestKilledRankEndsTheMakingOfAWindow(t *testing.T) {
	onEachPath(t, func(t *testing.T, j job, open string) {
		j[1].tell(order{Do: open, N: 8})
		j[2].tell(order{Do: open, N: 8})
		j[0].kill()
		assertLost(t, j[1].hear(), 0)
		assertLost(t, j[2].hear(), 0)
	})
}

func TestStoppedTargetIsAwaitedUnlessItIsMapped(t *testing.T) {
	const words = 1 << 19 // more than a socket holds
	onEachPath(t, func(t *testing.T, j job, open string) {
		j.must(order{Do: open, N: words})
		j[1].stop()
		j[0].must(order{Do: "fill", N: 2})
		j[2].must(order{Do: "begin a get", N: 1})
		j[0].tell(order{Do: "fill", N: 1})
		if strings.HasSuffix(t.Name(), "mapped") {
			require.Empty(t, j[0].hear().Err)
			j[1].resume()
		} else {
			assert.Equal(t, []int{1}, j[2].must(order{Do: "call the roll"}).Ranks)
			j[1].resume()
			require.Empty(t, j[0].hear().Err)
		}
		j[2].must(order{Do: "finish"})
		assert.Equal(t, words-1, j[1].must(order{Do: "add up"}).N)
		assert.Equal(t, words-1, j[2].must(order{Do: "add up"}).N)
	})
}

// switches counts the times that a process's threads have gone to sleep, or been made to wait.
func (p *process) switches() (total int) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.Pid()))
	require.NoError(p.t, err)
	for _, thread := range threads {
		status, _ := os.ReadFile(thread) // the thread may have ended
		for _, match := range regexp.MustCompile(`ctxt_switches:\s+(\d+)`).FindAllSubmatch(status, -1) {
			n, _ := strconv.Atoi(string(match[1]))
			total += n
		}
	}
	return total
}

func TestWindowsIdleAndLeakNothing(t *testing.T) {
	onEachPath(t, func(t *testing.T, j job, open string) {
		j.must(order{Do: "close"})
		before := descriptorsOf(t, j[1].Pid())
		j.must(connectOrder)
		j.must(order{Do: open, N: 1000})
		j[0].must(order{Do: "fill", N: 1})
		j[1].must(order{Do: "fill", N: 2})
		assert.Eventually(t, func() bool {
			start := j[1].switches()
			time.Sleep(300 * time.Millisecond)
			return j[1].switches() == start
		}, patienceOfTests, time.Millisecond, "a rank that is not called never rests")
		j.must(order{Do: "close"})
		assert.Equal(t, 999, j[1].must(order{Do: "add up"}).N)
		j.must(order{Do: "release"})
		assert.Equal(t, before, descriptorsOf(t, j[1].Pid()))
		assert.Zero(t, j[1].mappings())
	})
}

func TestWindowWithoutMemoryIsAnError(t *testing.T) {
	j := startJob(t, "", "", "")
	j.must(connectOrder)
	for _, r := range j.do(order{Do: "allocate", N: 1 << 42}) {
		assert.Equal(t, backends.ErrSystem.Error(), r.Class, r.Err)
		assert.Contains(t, r.Err, "more than its memory")
	}
	j.must(order{Do: "close"})
	j.must(connectOrder)
	j[0].limit(unix.RLIMIT_FSIZE, 1<<20)
	for _, r := range j.do(order{Do: "allocate", N: 1 << 20}) {
		assert.Equal(t, backends.ErrSystem.Error(), r.Class, r.Err)
		assert.Equal(t, []int{0}, r.Ranks, r.Err)
	}
}

// The conformance suite checks the results, which cannot show which way they came.
func TestOnlySymmetricTensorsAreReadInPlace(t *testing.T) {
	for _, kind := range []backends.Kind{backends.AllReduce, backends.AllGather, backends.ReduceScatter, backends.Broadcast} {
		for _, symmetric := range []int{0, 1, 2} {
			trial := trial{kind, 2, 1, 2 * tuning.Default.Direct}
			comms := trial.connect(t, &engine{tuning: &tuning.Default})
			var running sync.WaitGroup
			for rank, c := range comms {
				running.Go(func() {
					program := trial.program(t, c, rank < symmetric)
					assert.NoError(t, finishOp(c.Start(&program[0])))
					assert.Equal(t, symmetric == 2, c.(*communicator).onHost.HasReadInPlace(), "%v, %d symmetric", kind, symmetric)
					assert.NoError(t, c.Close())
				})
			}
			running.Wait()
		}
	}
}
