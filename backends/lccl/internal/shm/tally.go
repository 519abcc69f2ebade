package shm

import "sync/atomic"

// On a large host, every rank watching every other's flag would move a number of
// cache lines that grows with the square of the ranks. There the ranks count
// themselves in, team by team. The last of each team counts the team in, the
// last of all writes the outcome, and that one word is what the others watch.
//
// No rank publishes round n+1 before it has seen the outcome of n, so whoever
// completes a count can reset it.
type tally struct {
	first, end   int // this rank's team is ranks [first, end)
	teamSize     int
	team, teams  *atomic.Uint32
	outcome      *atomic.Uint64
	teamsInTotal uint32
}

// Added to the count of teams, and to an outcome, for headers that differ. An outcome also has
// the round's number in its high half, and the last rank to come in its low byte.
const unlike = 1 << 16

func (s *segment) tally(start, rank int) *tally {
	if s.teams() == 1 {
		return nil
	}
	team := rank / s.Team
	return &tally{
		first: team * s.Team, end: min((team+1)*s.Team, s.Ranks), teamSize: s.Team, teamsInTotal: uint32(s.teams()),
		outcome: at[atomic.Uint64](s.memory, start+s.tallies),
		teams:   at[atomic.Uint32](s.memory, start+s.tallies+line),
		team:    at[atomic.Uint32](s.memory, start+s.tallies+(2+team)*line),
	}
}

// arrive counts rank into a round. If it has terms, the headers are compared with them on the way.
func (t *tally) arrive(rank int, number uint32, headers []*Header, terms *Fingerprint) {
	differs := func(from, to, step int) uint32 {
		for r := from; terms != nil && r < to; r += step {
			if !headers[r].has(terms) {
				return unlike
			}
		}
		return 0
	}
	if int(t.team.Add(1)) != t.end-t.first {
		return
	}
	t.team.Store(0)
	count := t.teams.Add(1 + differs(t.first, t.end, 1))
	if count%unlike != t.teamsInTotal {
		return
	}
	t.teams.Store(0)
	verdict := min(count/unlike, 1)*unlike | differs(0, len(headers), t.teamSize)
	t.outcome.Store(uint64(number)<<32 | uint64(verdict) | uint64(rank))
}
