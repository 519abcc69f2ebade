package membership

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"lccl/backends/lccl/internal/fingerprint"
	"lccl/internal/poll"
	"lccl/internal/ranks"
)

// Across hosts, a rank mostly waits for one that is itself waiting. To find who
// is really late, it asks each rank that it waits for whom that waits for, and so on.

// A position is how far a rank has come.
type position struct {
	// Seq and Last are the number and name of the latest collective that it has started.
	Seq  uint64
	Last string
	// WaitingFor is empty unless it is stalled in that collective.
	WaitingFor []int
	// Finished counts the collectives that it has finished, the engine's own too.
	Finished uint64

	// Last is worked out from this only if someone asks.
	terms fingerprint.Fingerprint
}

// note describes a rank that is late. A nil p is one that did not answer.
func (p *position) note() string {
	if p == nil {
		return "no answer: it may be stopped"
	}
	return LastReached(p.Last)
}

// LastReached describes a late rank by the name of its last collective, which is empty if it has had none.
func LastReached(name string) string {
	if name == "" {
		return "no collective started yet"
	}
	return "last reached " + name
}

// answerTime bounds each wave of questions. A stopped rank never answers.
const answerTime = 250 * time.Millisecond

// maxAsked bounds one wave, and what one answer can add to the next.
const maxAsked = 64

// Progress tells other ranks how far this one has come, and asks them.
type Progress struct {
	rank, size int
	// call returns another rank's Status.
	call     func(ctx context.Context, rank int) ([]byte, error)
	current  atomic.Pointer[position]
	finished atomic.Uint64
}

// NewProgress returns the Progress of rank among size, which asks another through call.
func NewProgress(rank, size int, call func(context.Context, int) ([]byte, error)) *Progress {
	r := &Progress{rank: rank, size: size, call: call}
	r.current.Store(new(position))
	return r
}

// Note records that this rank is in collective seq, or with 0 is connecting, and for whom it is stalled there.
func (r *Progress) Note(seq uint64, terms fingerprint.Fingerprint, waitingFor []int) {
	r.current.Store(&position{Seq: seq, WaitingFor: waitingFor, terms: terms})
}

// NoteFinished records that this rank has finished another collective.
func (r *Progress) NoteFinished() { r.finished.Add(1) }

// CaughtUp returns those of peers that say that they have finished all the collectives that this
// rank has, and those that say that they have not. The rest have not answered.
func (r *Progress) CaughtUp(peers []int) (have, haveNot []int) {
	finished := r.finished.Load()
	for wave := range slices.Chunk(peers, maxAsked) {
		for i, answer := range r.ask(wave) {
			if answer != nil && answer.Finished >= finished {
				have = append(have, wave[i])
			} else if answer != nil {
				haveNot = append(haveNot, wave[i])
			}
		}
	}
	return have, haveNot
}

// catchUpTime bounds AwaitOthers. What a rank has handed to its sockets arrives sooner on any usable network.
const catchUpTime = 2 * time.Second

// AwaitOthers gives the other ranks, if they are few enough to ask, time to finish the collectives that this one has.
// Their last bytes may still be on the way, and the news of a later failure would overtake them.
func (r *Progress) AwaitOthers() {
	if r.size > maxAsked {
		return
	}
	var behind []int
	for rank := range r.size {
		if rank != r.rank {
			behind = append(behind, rank)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), catchUpTime)
	defer cancel()
	_ = poll.Until(ctx, func() (bool, error) { // the failure is due either way
		_, behind = r.CaughtUp(behind)
		return behind == nil, nil
	})
}

// Status returns the answer to another rank's question.
func (r *Progress) Status() []byte {
	p := *r.current.Load()
	p.Finished = r.finished.Load()
	if p.WaitingFor = p.WaitingFor[:min(len(p.WaitingFor), maxAsked)]; p.Seq != 0 {
		p.Last = p.terms.Name(p.Seq)
	}
	encoded, _ := json.Marshal(p) // numbers and a string cannot fail
	return encoded
}

// Late says who holds up collective seq, in which this rank waits for awaited.
func (r *Progress) Late(awaited []int, seq uint64) (late []int, description string) {
	if notes := r.follow(awaited, seq); len(notes) > 0 {
		return describeLate(notes)
	}
	return awaited, ranks.List(awaited)
}

// Behind says who keeps peer from a message: peer itself, or those that it awaits in a collective.
func (r *Progress) Behind(peer int) (late []int, description string) {
	answer := r.ask([]int{peer})[0]
	if answer != nil {
		if notes := r.follow(answer.WaitingFor, answer.Seq); len(notes) > 0 {
			late, description = describeLate(notes)
			return late, fmt.Sprintf("it is in %s, waiting for %s", answer.Last, description)
		}
	}
	return []int{peer}, answer.note()
}

// follow returns a note on each rank that holds up collective seq, given some that are awaited in it.
func (r *Progress) follow(awaited []int, seq uint64) map[int]string {
	asked, notes := map[int]bool{r.rank: true}, map[int]string{}
	queue := slices.Clone(awaited)
	if len(awaited) > 0 && r.size <= maxAsked { // so few can all be asked, which finds every late one
		queue = make([]int, r.size)
		for rank := range queue {
			queue[rank] = rank
		}
	}
	for {
		var wave []int
		for ; len(queue) > 0 && len(wave) < maxAsked; queue = queue[1:] {
			if rank := queue[0]; rank >= 0 && rank < r.size && !asked[rank] {
				asked[rank], wave = true, append(wave, rank)
			}
		}
		if wave == nil || len(notes) >= maxAsked {
			return notes
		}
		for i, answer := range r.ask(wave) {
			switch {
			case answer != nil && len(answer.WaitingFor) > 0:
				queue = append(queue, answer.WaitingFor...)
			case answer != nil && seq != 0 && answer.Seq >= seq: // it has come, and waits for no one
			default:
				notes[wave[i]] = answer.note()
			}
		}
	}
}

// ask returns each rank's position, or nil where it gave none.
func (r *Progress) ask(wave []int) []*position {
	ctx, cancel := context.WithTimeout(context.Background(), answerTime)
	defer cancel()
	answers := make([]*position, len(wave))
	var asking sync.WaitGroup
	for i, rank := range wave {
		asking.Go(func() {
			var p position
			if encoded, err := r.call(ctx, rank); err == nil && json.Unmarshal(encoded, &p) == nil {
				answers[i] = &p
			}
		})
	}
	asking.Wait()
	return answers
}

// describeLate puts together the ranks that have the same note.
func describeLate(notes map[int]string) (late []int, description string) {
	byNote := map[string][]int{}
	for rank := range notes {
		late = append(late, rank)
	}
	slices.Sort(late)
	var order []string
	for _, rank := range late {
		if byNote[notes[rank]] == nil {
			order = append(order, notes[rank])
		}
		byNote[notes[rank]] = append(byNote[notes[rank]], rank)
	}
	for i, note := range order {
		order[i] = fmt.Sprintf("%s (%s)", ranks.List(byNote[note]), note)
	}
	return late, strings.Join(order, ", ")
}
