package rendezvous

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/store"
)

// A tap is a way into a real store that sees each call of a meeting first, and may fail it.
type tap struct {
	store.Store
	before func(method, key string) error
}

func (s tap) Set(ctx context.Context, key string, value []byte) error {
	if err := s.before("Set", key); err != nil {
		return err
	}
	return s.Store.Set(ctx, key, value)
}

func (s tap) Get(ctx context.Context, key string) ([]byte, error) {
	if err := s.before("Get", key); err != nil {
		return nil, err
	}
	return s.Store.Get(ctx, key)
}

func (s tap) Check(ctx context.Context, keys ...string) (bool, error) {
	if err := s.before("Check", keys[0]); err != nil {
		return false, err
	}
	return s.Store.Check(ctx, keys...)
}

func (s tap) Add(ctx context.Context, key string, delta int64) (int64, error) {
	if err := s.before("Add", key); err != nil {
		return 0, err
	}
	return s.Store.Add(ctx, key, delta)
}

var errStore = errors.New("the store is down")

type roster struct {
	incarnations []backends.Incarnation
	id           backends.UniqueID
}

// attend meets as the process whose incarnation is life + rank.
func attend(ctx context.Context, s store.Store, life, rank, size int) (roster, error) {
	met, _, err := Meet(ctx, s, caller(life, rank, size), Exchange[any, any]{})
	return roster{met.Incarnations, met.ID}, err
}

func caller(life, rank, size int) Caller {
	newID := func() (backends.UniqueID, error) { return []byte(rand.Text()), nil }
	return Caller{Rank: rank, Size: size, Incarnation: backends.Incarnation(life + rank), NewID: newID}
}

func requireAgreed(t *testing.T, rosters []roster, life int) {
	t.Helper()
	want := roster{id: rosters[0].id}
	for rank := range rosters {
		want.incarnations = append(want.incarnations, backends.Incarnation(life+rank))
	}
	require.NotEmpty(t, want.id)
	require.Equal(t, slices.Repeat([]roster{want}, len(rosters)), rosters)
}

// requireMeets holds a meeting, to which rank 0 comes after a delay.
func requireMeets(t *testing.T, s store.Store, life, size int, delay time.Duration) {
	t.Helper()
	requireAgreed(t, all(t, size, func(rank int) (roster, error) {
		if rank == 0 {
			time.Sleep(delay)
		}
		return attend(within(t, hang), s, life, rank, size)
	}), life)
}

func TestEachRankMakesAtMostEightCalls(t *testing.T) {
	for _, size := range []int{1, 2, 3, 4, 5, 9, 10, 75, 300} {
		memory := store.NewMemory()
		calls := make([]atomic.Int32, size)
		requireAgreed(t, all(t, size, func(rank int) (roster, error) {
			return attend(within(t, hang), tap{memory, func(string, string) error {
				calls[rank].Add(1)
				return nil
			}}, 100, rank, size)
		}), 100)
		for rank := range calls {
			assert.LessOrEqual(t, int(calls[rank].Load()), 8, "rank %d of %d", rank, size)
		}
	}
}

// fourCalls is a store that has only set, get, add and wait.
type fourCalls struct{ store.Store }

func (fourCalls) Check(context.Context, ...string) (bool, error) { return false, errors.ErrUnsupported }
func (fourCalls) Delete(context.Context, string) (bool, error)   { panic("no such call") }
func (fourCalls) CompareAndSet(context.Context, string, []byte, []byte) ([]byte, bool, error) {
	panic("no such call")
}

func TestSetGetAddAndWaitAreEnough(t *testing.T) {
	t.Parallel()
	s := fourCalls{store.NewMemory()}
	requireMeets(t, s, 100, 3, 0)
	requireFault(t, errorOf(attend(within(t, brief), s, 200, 0, 2)), backends.ErrTimeout, 1)
	requireMeets(t, s, 300, 4, 0)
}

func TestMeetAgainAtOnce(t *testing.T) {
	const size, meetings = 4, 60
	s := store.NewMemory()
	var rosters [meetings][size]roster
	all(t, size, func(rank int) (_ any, err error) {
		for i := 0; i < meetings && err == nil; i++ {
			rosters[i][rank], err = attend(within(t, hang), s, 100*(i+1), rank, size)
		}
		return nil, err
	})
	for i := range rosters {
		requireAgreed(t, rosters[i][:], 100*(i+1))
	}
	requireMeets(t, s, 9000, size+3, 0) // with ranks that have been to none of those
}

func TestASlowRankIsNotSweptIntoTheNextMeeting(t *testing.T) {
	memory := store.NewMemory()
	var once sync.Once
	slow := tap{memory, func(method, key string) error {
		if method == "Get" && strings.HasSuffix(key, "result/1") {
			once.Do(func() { time.Sleep(brief) })
		}
		return nil
	}}
	var rosters [2][2]roster
	all(t, 2, func(rank int) (_ any, err error) {
		for i := 0; i < 2 && err == nil; i++ {
			rosters[i][rank], err = attend(within(t, hang), []store.Store{memory, slow}[rank], 100*(i+1), rank, 2)
		}
		return nil, err
	})
	requireAgreed(t, rosters[0][:], 100)
	requireAgreed(t, rosters[1][:], 200)
}

// crash holds a meeting whose ranks all die after so many calls in all, and
// reports whether that cut anything short.
func crash(t *testing.T, s store.Store, size, calls int) bool {
	ctx, cancel := context.WithCancel(within(t, hang))
	defer cancel()
	var made atomic.Int32
	dying := tap{s, func(string, string) error {
		if int(made.Add(1)) > calls {
			cancel()
			return errStore
		}
		return nil
	}}
	together(size, func(rank int) (roster, error) { return attend(ctx, dying, 100, rank, size) })
	return int(made.Load()) > calls
}

func TestMeetAfterACrashAtAnyPoint(t *testing.T) {
	for _, sizes := range [][2]int{{3, 3}, {7, 7}, {2, 3}, {3, 2}, {2, 6}} {
		for calls, crashed := 0, true; crashed; calls++ {
			s := store.NewMemory()
			crashed = crash(t, s, sizes[0], calls)
			if calls%3 == 0 { // and again, while it passes over what the first has left
				crash(t, s, sizes[calls%2], calls*7%40)
			}
			// The delay lets the others find the stale keys first.
			requireMeets(t, s, 200, sizes[1], time.Duration(min(calls%4, 1))*2*time.Millisecond)
		}
	}
}

func TestMeetPassesOverAnUnreadableLeader(t *testing.T) {
	for _, value := range []string{"", "\x01 from the first release", fmt.Sprintf(`{"Version":%d,"Size":2}`, version+1)} {
		s := store.NewMemory()
		require.NoError(t, s.Set(t.Context(), "meet/leader", []byte(value)))
		_, err := attend(within(t, brief/3), s, 100, 1, 2)
		requireFault(t, err, backends.ErrTimeout, 0)
		assert.ErrorContains(t, err, "another release")
		requireMeets(t, s, 100, 2, time.Millisecond)
	}
}

func TestMeetDeadlineNamesTheAbsentOnEveryRank(t *testing.T) {
	for _, tc := range []struct {
		size   int
		absent []int
		stale  bool
	}{
		{2, []int{1}, false}, {4, []int{1, 3}, false}, {3, []int{0}, false}, {30, []int{1, 7, 29}, false},
		{4, []int{2}, true}, {3, []int{0}, true},
	} {
		t.Run(fmt.Sprint(tc), func(t *testing.T) {
			t.Parallel()
			s := store.NewMemory()
			if tc.stale {
				requireMeets(t, s, 100, tc.size, 0)
			}
			_, errs := together(tc.size, func(rank int) (roster, error) {
				if slices.Contains(tc.absent, rank) {
					return roster{}, nil
				}
				return attend(within(t, 2*brief+time.Duration(rank%3)*brief/3), s, 200, rank, tc.size)
			})
			for rank, err := range errs {
				if !slices.Contains(tc.absent, rank) {
					requireFault(t, err, backends.ErrTimeout, tc.absent...)
				}
			}
		})
	}
}

func TestMeetNamesARankThatStoppedHalfway(t *testing.T) {
	memory := store.NewMemory()
	broken := tap{memory, func(method, key string) error {
		if method == "Set" && strings.Contains(key, "report") {
			return errStore
		}
		return nil
	}}
	_, errs := together(11, func(rank int) (roster, error) {
		if rank == 3 {
			return attend(within(t, hang), broken, 100, rank, 11)
		}
		return attend(within(t, 2*brief), memory, 100, rank, 11)
	})
	assert.ErrorIs(t, errs[3], errStore)
	for _, err := range slices.Delete(errs, 3, 4) {
		requireFault(t, err, backends.ErrTimeout, 3)
	}
}

func TestMeetWithDifferentSizes(t *testing.T) {
	for _, sizes := range [][]int{{2, 3}, {3, 2}, {3, 3, 4}, {2, 0, 3}, {2, 9}} {
		s := store.NewMemory()
		_, errs := together(len(sizes), func(rank int) (roster, error) {
			if sizes[rank] == 0 {
				return roster{}, nil
			}
			if rank == len(sizes)-1 {
				time.Sleep(brief / 3)
			}
			return attend(within(t, hang), s, 100, rank, sizes[rank])
		})
		odd := len(sizes) - 1
		for rank, err := range errs {
			if sizes[rank] > 0 {
				requireFault(t, err, backends.ErrMismatch, 0, odd)
				assert.ErrorContains(t, err, fmt.Sprintf("size of %d, rank %d has %d", sizes[0], odd, sizes[odd]))
			}
		}
		requireMeets(t, s, 200, 5, time.Millisecond)
	}
}

func TestTheLaterOfTwoClaimsWins(t *testing.T) {
	for twice := range 2 {
		s, ctx := store.NewMemory(), within(t, hang)
		start := func(life, rank int) func() (roster, error) {
			defer time.Sleep(brief / 3)
			return inBackground(func() (roster, error) { return attend(ctx, s, life, rank, 3) })
		}
		other, earlier, later := start(200, 1-twice), start(100, twice), start(200, twice)
		_, err := earlier()
		requireFault(t, err, backends.ErrMismatch, twice)
		assert.ErrorContains(t, err, "another process")
		ranks := []func() (roster, error){other, other, start(200, 2)}
		ranks[twice] = later
		requireAgreed(t, all(t, 3, func(rank int) (roster, error) { return ranks[rank]() }), 200)
	}
}

func TestARankRestartsDuringAMeeting(t *testing.T) {
	s, ctx := store.NewMemory(), within(t, hang)
	leader := inBackground(func() (roster, error) { return attend(ctx, s, 200, 0, 3) })
	requireFault(t, errorOf(attend(within(t, brief), s, 100, 1, 3)), backends.ErrTimeout, 2)
	requireAgreed(t, all(t, 3, func(rank int) (roster, error) {
		if rank == 0 {
			return leader()
		}
		time.Sleep(time.Duration(rank-1) * brief / 3)
		return attend(ctx, s, 200, rank, 3)
	}), 200)
}

func TestMeetFailures(t *testing.T) {
	down := tap{store.NewMemory(), func(string, string) error { return errStore }}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for rank := range 2 {
		assert.ErrorIs(t, errorOf(attend(within(t, hang), down, 100, rank, 2)), errStore)
		assert.ErrorIs(t, errorOf(attend(cancelled, store.NewMemory(), 100, rank, 2)), context.Canceled)
	}
	for _, bad := range [][2]int{{0, 0}, {-1, 2}, {2, 2}, {0, maxRanks + 1}} {
		assert.ErrorIs(t, errorOf(attend(t.Context(), down, 100, bad[0], bad[1])), backends.ErrInvalid)
	}
	assert.ErrorIs(t, errorOf(attend(t.Context(), nil, 100, 0, 2)), backends.ErrInvalid)
}

func TestRanksThatNameDifferentMembers(t *testing.T) {
	s := store.NewMemory()
	_, errs := together(3, func(rank int) (any, error) {
		c := caller(100, rank, 3)
		c.Members = [][]int{nil, {4, 5, 6}, {4, 5, 7}}[rank]
		_, _, err := Meet(within(t, hang), s, c, Exchange[any, any]{})
		return nil, err
	})
	for _, err := range errs {
		requireFault(t, err, backends.ErrMismatch, 1, 2)
	}
}

func TestARankThatWaitsForAnotherIsNotBlamed(t *testing.T) {
	s := store.NewMemory()
	_, errs := together(4, func(rank int) (any, error) {
		x := Exchange[any, any]{Reply: func(ctx context.Context, _ backends.Clique, _ []any, waiting Waiting) any {
			if rank < 2 {
				defer waiting(2)()
				<-ctx.Done()
			}
			return nil
		}}
		_, _, err := Meet(within(t, 2*brief), s, caller(100, rank, 4), x)
		return nil, err
	})
	for _, err := range slices.Delete(errs, 2, 3) {
		requireFault(t, err, backends.ErrTimeout, 2)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(message{Size: 2, Entries: map[int]entry{1: {Value: []byte("1"), PublicKey: []byte{1}}}, SealedID: []byte("id")}.encode())
	f.Add(message{Size: 2, Conflict: &conflict{Rank: 2, Size: 3, Absent: []int{1}}}.encode())
	f.Add([]byte(`{"Version":4,"Size":1,"Entries":{"-1":{}}}`))
	key, err := kem.GenerateKey()
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := decode(data)
		if err != nil {
			return
		}
		again, err := decode(m.encode())
		require.NoError(t, err)
		require.Equal(t, m.encode(), again.encode())
		require.LessOrEqual(t, len(m.Entries), m.Size)
		if m.Size > 1 {
			require.Error(t, errorOf(unseal(m, m.Size-1, key)))
		}
	})
}
