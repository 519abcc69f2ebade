package rendezvous

import (
	"encoding/json"
	"errors"
	"fmt"

	"lccl/backends"
)

// version is that of this protocol. The first two were binary, and began with their number.
const version = 4

// A message is any value in the store, but for the counters. Its key says what it means.
type message struct {
	Version int
	// Size is the number of ranks that rank 0 expects.
	Size int
	// Entries, by rank, are those of a branch in a report, and of all ranks in a result.
	Entries  map[int]entry `json:",omitempty"`
	SealedID []byte        `json:",omitempty"`
	// A result may instead say that its attempt is closed, or that ranks disagree on the size.
	Closed   bool      `json:",omitempty"`
	Conflict *conflict `json:",omitempty"`
}

// An entry is what one rank gives to a round.
type entry struct {
	// Value is the hello or the reply.
	Value json.RawMessage
	// These are for the first round. Members is a digest of [Caller.Members], or 0.
	PublicKey   []byte               `json:",omitempty"`
	Incarnation backends.Incarnation `json:",omitempty"`
	Members     uint64               `json:",omitempty"`
	// MAC is for the second.
	MAC []byte `json:",omitempty"`
}

// A conflict is a rank whose size is not rank 0's. That rank writes it as the first result, not knowing
// whether rank 0 is alive. Rank 0 repeats it as the second, and adds the ranks that have yet to come.
type conflict struct {
	Rank, Size int
	Absent     []int
}

func (m message) encode() []byte {
	m.Version = version
	data, _ := json.Marshal(m) // its values have been encoded or decoded before
	return data
}

var errUnreadable = errors.New("the store has a value that is unreadable, or from another release of lccl")

func decode(data []byte) (m message, err error) {
	if json.Unmarshal(data, &m) != nil || m.Version != version || m.Size < 1 || m.Size > maxRanks {
		return message{}, errUnreadable
	}
	if c := m.Conflict; c != nil && (c.Rank < 1 || c.Rank >= c.Size || c.Size > maxRanks) {
		return message{}, errUnreadable
	}
	for rank := range m.Entries {
		if rank < 0 || rank >= m.Size {
			return message{}, errUnreadable
		}
	}
	return m, nil
}

// valuesOf returns each rank's value in a result.
func valuesOf[T any](result message) ([]T, error) {
	values := make([]T, result.Size)
	for rank := range values {
		if json.Unmarshal(result.Entries[rank].Value, &values[rank]) != nil {
			return nil, backends.Faultf(backends.ErrMismatch, []int{rank}, "for rank %d, %v", rank, errUnreadable)
		}
	}
	return values, nil
}

func (m message) describeConflict() string {
	return fmt.Sprintf("rank 0 has a world size of %d, rank %d has %d", m.Size, m.Conflict.Rank, m.Conflict.Size)
}
