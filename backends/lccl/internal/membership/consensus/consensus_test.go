package consensus

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const hang = 30 * time.Second

// A member is a rank on real sockets that can be made to stop at its nth message.
type member struct {
	*Acceptor
	fuse    atomic.Int64
	stopped func() // called in place of the nth write, and of each after it
	gone    atomic.Bool
	built   []string // nonces

	verdict Proposal
	err     error
}

type fused struct {
	io.ReadWriteCloser
	member *member
}

func (f fused) Write(p []byte) (int, error) {
	if f.member.stopped != nil && f.member.fuse.Add(-1) < 0 {
		if f.member.stopped(); f.member.gone.Load() {
			return 0, io.ErrClosedPipe
		}
	}
	return f.ReadWriteCloser.Write(p)
}

type clique struct {
	secret  auth.Secret
	members []*member
	// build, if set, can fail a rank's Build.
	build func(rank int) error
	// hasProof, if set, says which ranks know of those that are gone.
	hasProof   func(rank int) bool
	arrivals   sync.Map // at the barrier, by nonce
	superseded atomic.Bool
}

func newClique(t *testing.T, size int) *clique {
	c := &clique{secret: auth.NewSecret([]byte(rand.Text()), "")}
	for rank := range size {
		m := &member{Acceptor: NewAcceptor(rank, size)}
		server, err := listenLocally(c.secret, rank, func(peer int, conn io.ReadWriteCloser) {
			m.Answer(peer, fused{conn, m})
		})
		require.NoError(t, err)
		t.Cleanup(func() {
			m.Close()
			server.Close()
		})
		c.members = append(c.members, m)
	}
	return c
}

func (c *clique) run(ctx context.Context, m *member, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, hang)
	defer cancel()
	m.verdict, m.err = m.Run(ctx, Plan{
		Patience:   patience,
		Superseded: c.superseded.Load,
		Gone:       func(peer int) bool { return c.members[peer].gone.Load() && (c.hasProof == nil || c.hasProof(m.rank)) },
		Call: func(ctx context.Context, peer int) (io.ReadWriteCloser, error) {
			if c.members[peer].gone.Load() {
				return nil, ErrEnded
			}
			conn, err := m.CallLocally(ctx, c.secret, peer, func() bool { return false })
			return fused{conn, m}, err
		},
		Build: func(_ context.Context, proposal Proposal, barrier func() error) error {
			arrivals, _ := c.arrivals.LoadOrStore(proposal.Nonce, new(atomic.Int64))
			arrivals.(*atomic.Int64).Add(1)
			err := barrier()
			if came := int(arrivals.(*atomic.Int64).Load()); err == nil && came != len(proposal.Members) {
				panic(fmt.Sprint("the barrier let a rank pass with only ", came, " of ", proposal.Members))
			}
			if err == nil && c.build != nil {
				err = c.build(m.rank)
			}
			if err == nil {
				m.built = append(m.built, proposal.Nonce)
			}
			return err
		},
	})
	if m.err == nil && !m.gone.Load() {
		c.superseded.Store(true)
	}
}

// runOthers runs all but the victim to their ends, and checks that they agree.
func (c *clique) runOthers(t *testing.T, victim int, patience time.Duration) Proposal {
	others := slices.Delete(slices.Clone(c.members), victim, victim+1)
	var running sync.WaitGroup
	for _, m := range others {
		running.Go(func() { c.run(t.Context(), m, patience) })
	}
	running.Wait()
	for _, m := range others {
		require.NoError(t, m.err, "rank %d", m.rank)
		require.Equal(t, others[0].verdict, m.verdict)
		require.Contains(t, m.verdict.Members, m.rank)
		require.Contains(t, m.built, m.verdict.Nonce)
	}
	return others[0].verdict
}

// eachMoment runs test for a leader and a follower of 4 ranks, at each of the messages that they send.
func eachMoment(t *testing.T, test func(t *testing.T, c *clique, victim *member)) {
	var tests sync.WaitGroup
	for victim, messages := range map[int]int{0: 13, 2: 5} {
		for n := range messages {
			tests.Go(func() {
				t.Run(fmt.Sprintf("rank %d at message %d", victim, n), func(t *testing.T) {
					c := newClique(t, 4)
					c.members[victim].fuse.Store(int64(n))
					test(t, c, c.members[victim])
				})
			})
		}
	}
	tests.Wait()
}

func TestSurvivorsAgreeWheneverOneDies(t *testing.T) {
	eachMoment(t, func(t *testing.T, c *clique, victim *member) {
		ctx, cancel := context.WithCancel(t.Context())
		victim.stopped = func() {
			victim.gone.Store(true)
			victim.Close()
			cancel()
		}
		var running sync.WaitGroup
		defer running.Wait()
		running.Go(func() { c.run(ctx, victim, 2*hang) })
		c.runOthers(t, victim.rank, 2*hang)
	})
}

func TestAFrozenRankGetsTheSameVerdictOrNone(t *testing.T) {
	eachMoment(t, func(t *testing.T, c *clique, victim *member) {
		thawed, thaw := context.WithCancel(t.Context())
		defer thaw()
		victim.stopped = func() { <-thawed.Done() }
		var running sync.WaitGroup
		running.Go(func() { c.run(t.Context(), victim, 2*hang) })
		verdict := c.runOthers(t, victim.rank, grace)
		thaw()
		if running.Wait(); victim.err == nil {
			assert.Equal(t, verdict, victim.verdict)
		} else {
			assert.ErrorContains(t, victim.err, "have gone on without")
		}
	})
}

func TestAVerdictThatOneFollowerHasHeardReachesTheOthersSoon(t *testing.T) {
	for _, size := range []int{3, 5} {
		c := newClique(t, size)
		thawed, thaw := context.WithCancel(t.Context())
		leader := c.members[0]
		leader.stopped = func() { <-thawed.Done() }
		leader.fuse.Store(math.MaxInt64)
		var building sync.WaitGroup
		building.Add(size)
		c.build = func(rank int) error {
			building.Done()
			if building.Wait(); rank == 0 {
				leader.fuse.Store(1) // all that it has left to send is the verdict
			}
			return nil
		}
		var running sync.WaitGroup
		running.Go(func() { c.run(t.Context(), leader, 2*hang) })
		verdict := c.runOthers(t, 0, 2*hang)
		assert.Len(t, verdict.Members, size)
		thaw()
		running.Wait()
	}
}

func TestAFrozenLeaderDoesNotKeepItsFollowersFromTheNext(t *testing.T) {
	c := newClique(t, 4)
	var running sync.WaitGroup
	running.Go(func() { c.run(t.Context(), c.members[3], 2*hang) })
	conn, err := c.members[0].CallLocally(t.Context(), c.secret, 3, func() bool { return false })
	require.NoError(t, err)
	defer conn.Close()
	_, err = readMessage(conn, 4) // rank 3 now follows rank 0, which says no more
	require.NoError(t, err)
	for _, m := range c.members[1:3] {
		running.Go(func() { c.run(t.Context(), m, grace) })
	}
	running.Wait()
	for _, m := range c.members[1:] {
		assert.NoError(t, m.err)
		assert.Equal(t, []int{1, 2, 3}, m.verdict.Members)
	}
}

func TestAFailureThatLastsEndsTheAgreement(t *testing.T) {
	c := newClique(t, 3)
	c.build = func(rank int) error { return []error{nil, errors.New("no room"), nil}[rank] }
	var running sync.WaitGroup
	for _, m := range c.members {
		running.Go(func() { c.run(t.Context(), m, hang) })
	}
	running.Wait()
	for _, m := range c.members {
		assert.ErrorIs(t, m.err, backends.ErrAborted)
		assert.ErrorContains(t, m.err, "on rank 1: no room")
	}
}

func TestLatecomersDoNotGoOnTogether(t *testing.T) {
	c := newClique(t, 3)
	c.superseded.Store(true)
	c.members[1].gone.Store(true)
	var running sync.WaitGroup
	for _, rank := range []int{0, 2} {
		running.Go(func() {
			m := c.members[rank]
			c.run(t.Context(), m, hang)
			assert.ErrorContains(t, m.err, fmt.Sprint("have gone on without rank ", rank))
			assert.Empty(t, m.built)
		})
	}
	running.Wait()
}

func TestOnlyProofMakesARankGone(t *testing.T) {
	for _, witness := range []int{-1, 3, 4} {
		c := newClique(t, 5)
		c.hasProof = func(rank int) bool { return rank == witness }
		for _, m := range c.members[:3] {
			m.gone.Store(true)
		}
		var running sync.WaitGroup
		for _, m := range c.members[3:] {
			running.Go(func() { c.run(t.Context(), m, hang) })
		}
		running.Wait()
		for _, m := range c.members[3:] {
			if witness < 0 {
				assert.ErrorContains(t, m.err, "too few ranks came")
			} else if assert.NoError(t, m.err) {
				assert.Equal(t, []int{3, 4}, m.verdict.Members)
			}
		}
	}
}

func FuzzReadMessage(f *testing.F) {
	const size = 4
	for _, seed := range []string{
		``, `null`, `{"Kind":3}`, `{"Kind":7,"Proposal":{"Members":[0,3]}}`, `{"Kind":3,"Proposal":{"Members":[2,1]}}`,
		`{"Kind":8,"Ranks":[4]}`, `{"Kind":8,"Ranks":[-1]}`, `{"Kind":4}`,
	} {
		f.Add(append(binary.LittleEndian.AppendUint32(nil, uint32(len(seed))), seed...))
	}
	f.Add([]byte{255, 255, 255, 255})
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := readMessage(bytes.NewReader(data), size)
		if err != nil {
			return
		}
		if m.Kind == proposed || m.Kind == decided {
			m.Ranks = append(m.Ranks, m.Proposal.Members...)
		}
		for _, rank := range m.Ranks {
			require.True(t, rank >= 0 && rank < size)
		}
	})
}
